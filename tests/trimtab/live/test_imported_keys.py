"""The keys that jobs from other frameworks need, in a real run."""

import json

import pytest

from tests.trimtab.commands import records, settings, trimtab
from trimtab.config.job import load_job
from trimtab.config.job_data import model_of
from trimtab.data.model_files import load_tokenizer
from trimtab.errors import InputError

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}#"


def test_a_colocated_run_of_two_epochs_warms_up_over_its_share_and_saves_its_template(job, tmp_path):
    out = tmp_path / "out"
    rows = [json.dumps({"prompt": f"{n}+1=", "answer": "1"}) for n in (*range(8), "1" * 40)]
    job.with_name("train.jsonl").write_text("\n".join(rows))
    job.with_name("template.jinja").write_text(TEMPLATE)
    keys = settings(cluster__slots=2, start__batch_groups=2, train__epochs=2, train__warmup_ratio=0.5)
    keys += settings(data__max_prompt_tokens=16, start__trainers=2)
    keys += ["--set=start.colocated=true", "--set=model.chat_template=template.jinja"]
    assert "the policy pins lending off" in trimtab("run", job, "--dry-run", "--policy=static", *keys).stderr
    job.with_name("policy.toml").write_text('[batch_groups]\nmode = "pinned"\n[trainers]\nmode = "pinned"')
    command = trimtab("run", job, f"--out={out}", f"--policy={job.with_name('policy.toml')}", *keys)
    assert command.status == 0, command.stderr
    steps = records(out / "steps.jsonl")
    assert sorted(row for step in steps for row in step["prompt_ids"]) == sorted([*range(8)] * 2)
    assert [step["learning_rate"] / steps[-1]["learning_rate"] for step in steps] == pytest.approx(
        [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    )
    assert {step["trainers"] for step in steps} == {2}
    assert load_tokenizer(str(out / "model")).chat_template == TEMPLATE


def test_a_revision_chooses_the_models_files(job, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--owner--tiny"
    for commit, positions in (("a" * 40, 100), ("b" * 40, 200)):
        snapshot = repository / "snapshots" / commit
        snapshot.mkdir(parents=True)
        for file in job.with_name("model").glob("*.json"):
            values = json.loads(file.read_text())
            values |= {"max_position_embeddings": positions} if file.name == "config.json" else {}
            (snapshot / file.name).write_text(json.dumps(values))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def at(revision):
        return model_of(load_job(job, ["model.name=owner/tiny", f"model.revision={revision}"]))

    assert [at(letter * 40).max_positions for letter in "ab"] == [100, 200]
    with pytest.raises(InputError, match="at revision 'gone'"):
        at("gone")
