"""One real run from a dict, which its own reward steers by hand on the way."""

import json
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset

import trimtab
from tests.trimtab.commands import ROOT, records
from trimtab.python_job import job_file
from trimtab.report.command import report


@pytest.mark.usefixtures("warm_workers")
def test_a_dict_with_a_dataset_and_a_closure_trains_and_obeys_an_edit_of_its_rate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(ROOT / "examples/quickstart/model")
    out = tmp_path / "first"

    def score(response):
        policy, steps = out / "policy.toml", out / "steps.jsonl"
        if steps.exists() and steps.read_text().count("\n") >= 3 and "# edited" not in policy.read_text():
            policy.write_text("# edited\n[learning_rate]\nvalue = 3e-4")
            (out / "job.toml").write_text((out / "job.toml").read_text() + "\n")
        return ord(response[-1:] or "0") % 5 / 4

    job = {
        "model": {"name": Path("model"), "dtype": "float32", "revision": None},
        "data": {"path": Dataset.from_list([{"prompt": f"{n}+1="} for n in range(100)])},
        "reward": {"function": score},
        "rollout": {"engine": "torch", "max_tokens": 8},
        "train": {"steps": 16, "learning_rate": 1e-5, "max_learning_rate": 2e-4},
        "start": {"batch_groups": 4, "max_staleness": 1},
        "cluster": {"device": "cpu", "slots": 2},
    }
    summary = trimtab.run(job, out=out, policy="static")
    rates = [step["learning_rate"] for step in records(out / "steps.jsonl")]
    assert (rates[0], rates[-1]) == pytest.approx((1e-5, 2e-4))
    assert ["job.toml has no effect" in each for each in summary["warnings"]].count(True) == 1
    rollouts = pd.read_parquet(out / "rollouts")
    assert rollouts.reward.tolist() == list(map(score, rollouts.response))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "first-inputs", "model"]
    report([out], tmp_path / "page.html")
    assert "as far as train.max_learning_rate" in (tmp_path / "page.html").read_text()


def test_a_function_in_a_file_is_named_and_one_that_cant_be_sent_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with job_file({"reward": {"functions": {"a": json.dumps}}}, tmp_path) as file:
        assert f"{json.__file__}:dumps" in Path(file).read_text()
    with pytest.raises(trimtab.InputError, match=r"data\.path can't be saved"):
        trimtab.run({"data": {"path": pd.DataFrame({"answer": [1, "1/2"]})}})
    numbers = (number for number in range(3))
    with pytest.raises(trimtab.InputError, match=r"reward\.function can't be sent"):
        trimtab.run({"reward": {"function": lambda: next(numbers)}})
