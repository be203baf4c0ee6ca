"""Real runs of the quickstart at a learning rate that ruins the model, or with a reward that only seems to fall."""

import pytest
from safetensors.numpy import load_file

from tests.trimtab.commands import records, settings, trimtab
from trimtab.live.export import export

RUINOUS_RATE = 0.01
FALLING_REWARD = """
def score(completions, trainer_state, **_):
    return [len(each) / 100 - 5 * (trainer_state.global_step >= 14) for each in completions]
"""


def run(job, out, *more, status=0):
    command = trimtab("run", job, f"--out={out}", "--json", "--set=cluster.slots=2", *more)
    assert command.status == status, command.stderr
    return command.json


def same_weights(*folders):
    one, other = (load_file(folder / "model.safetensors") for folder in folders)
    return all((one[name] == other[name]).all() for name in one)


def test_a_collapse_stops_the_run_with_its_good_model_and_a_false_alarm_costs_nothing(job, tmp_path):
    out, keys = tmp_path / "out", settings(cluster__slots=1, start__batch_groups=2, train__keep_checkpoints=0)
    job.with_name("rewards.py").write_text(FALLING_REWARD)
    summary = run(job, out, "--policy=static", *keys, "--set=train.steps=100", status=1)
    good, last = summary["model_step"], summary["steps"]
    assert (summary["status"], summary["collapsed"], 5 <= good < 14, 24 < last < 32) == ("failed", True, True, True)
    assert summary["checkpoint"].endswith(f"step-{good:06}") and "--false-alarm" in summary["error"]
    assert export(out, tmp_path / "exported", None, print)["step"] == good
    for step, model in ((good, "model"), (last, "model.collapsed-1")):
        (out / model).rename(tmp_path / model)
        export(out, tmp_path / f"from-{step}", str(step), print)
        assert same_weights(tmp_path / f"from-{step}", tmp_path / model)
    assert not same_weights(tmp_path / "model", tmp_path / "model.collapsed-1")

    before = (out / "steps.jsonl").read_bytes()
    again = run(job, out, "--resume", "--false-alarm", *keys, f"--set=train.steps={last + 14}")
    assert (again["collapsed"], again["rollbacks"], again["model_step"]) == (False, 0, last + 14)
    assert (out / "steps.jsonl").read_bytes().startswith(before)
    assert not any(step["collapsed"] for step in records(out / "steps.jsonl")[last:])


@pytest.mark.slow
def test_a_run_that_is_ruined_at_once_gives_its_first_weights_and_resumes_at_a_lower_rate(job, tmp_path):
    out, keys = tmp_path / "out", settings(train__learning_rate=RUINOUS_RATE)
    summary = run(job, out, "--policy=static", *keys, status=1)
    assert (summary["model_step"], summary["checkpoint"], summary["steps"] < 40) == (0, None, True)
    assert same_weights(out / "model", job.parent / "model")
    again = run(job, out, "--resume", *keys, "--set=train.steps=2")
    assert (again["rollbacks"], again["steps"]) == (1, 2)
    assert [step["learning_rate"] for step in records(out / "steps.jsonl")] == pytest.approx([RUINOUS_RATE / 3] * 2)
    assert (out / f"checkpoints/step-{summary['steps']:06}.collapsed-1").exists()


def test_a_collapse_is_undone_and_the_lower_rate_outlasts_a_resume(job, tmp_path):
    out, policy = tmp_path / "out", tmp_path / "policy.toml"
    policy.write_text('[collapse]\nmax_rollbacks = 6\n[batch_groups]\nmode = "pinned"')
    keys = [f"--policy={policy}", *settings(train__learning_rate=RUINOUS_RATE, train__max_groups=320)]
    summary = run(job, out, *keys)
    steps, rollbacks = records(out / "steps.jsonl"), records(out / "rollbacks.jsonl")
    assert summary["rollbacks"] == len(rollbacks) > 0
    assert not any(step["collapsed"] for step in steps)
    assert [step["step"] for step in steps] == list(range(1, summary["steps"] + 1))
    assert steps[-1]["time_s"] > rollbacks[-1]["time_s"]
    rows = [row for step in steps for row in step["prompt_ids"]]
    assert len(rows) == len(set(rows)) == summary["groups"]["trained"] == summary["groups"]["issued"] == 320
    assert "roll_back" in [each["reason"] for each in records(out / "logs/undone-decisions.jsonl")]
    assert (out / f"checkpoints/step-{rollbacks[0]['step']:06}.collapsed-1").exists()

    run(job, out, *keys, "--resume", "--set=train.max_groups=336")
    assert records(out / "steps.jsonl")[-1]["learning_rate"] <= 1.001 * RUINOUS_RATE / 3 ** len(rollbacks)
