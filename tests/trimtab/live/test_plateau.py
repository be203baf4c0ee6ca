"""A run may end when it has stopped learning."""

import pytest

from controller.watchdog.health import Health
from tests.trimtab.commands import records, settings, trimtab
from tests.trimtab.live.checkpoints.folders import progress_at
from trimtab.config.job import Job
from trimtab.live.checkpoints.store import CheckpointStore
from trimtab.live.stop_rule import LiveStopRule

SOON_SOLVED = """
def score(completions, trainer_state, **_):
    return [1.0 if trainer_state.global_step else len(each) / 100 for each in completions]
"""


@pytest.mark.parametrize(
    ("patience", "plateau", "step", "ended_by"),
    [(None, "stalled", 900, None), (50, None, 900, None), (50, "stalled", 149, None), (50, "stalled", 150, "stalled")],
)
def test_a_plateau_ends_a_run_only_once_it_has_lasted_as_long_as_the_job_says(patience, plateau, step, ended_by):
    job = Job(model={"name": "a/b"}, data={"path": "a/b"}, train={"steps": 1000, "stop_after_plateau_steps": patience})
    rule = LiveStopRule(job, progress_at(step), job.train.max_groups)
    rule.end_on_plateau(step, Health(plateau=plateau, plateau_step=100))
    assert (rule.reached, rule.ended_by) == (bool(ended_by), ended_by)
    assert rule.would_end(step + 1, [], 0) == bool(patience and plateau)


@pytest.mark.slow
def test_a_solved_run_ends_if_asked_to_and_its_watchdog_sees_each_held_out_score_once(job, tmp_path):
    out = tmp_path / "out"
    job.with_name("rewards.py").write_text(SOON_SOLVED)
    held_out = tmp_path / "held-out.jsonl"
    held_out.write_text("".join(job.with_name("train.jsonl").read_text().splitlines(True)[-4:]))
    keys = [*settings(cluster__slots=1, start__batch_groups=2, eval__every_steps=1), f"--set=eval.path={held_out}"]

    def run(*more):
        command = trimtab("run", job, f"--out={out}", "--json", "--policy=static", "--resume", *keys, *more)
        assert command.status == 0, command.stderr
        return command.json

    summary = run(*settings(train__steps=100, train__stop_after_plateau_steps=2))
    last = summary["steps"]
    assert (summary["status"], summary["ended_by"], summary["alarm"], last < 40) == ("finished", "solved", None, True)
    assert [step["plateau"] for step in records(out / "steps.jsonl")[-4:]] == [None, "solved", "solved", "solved"]
    assert (summary["model_step"], summary["eval_reward_last"]) == (last, 1)

    again = run(*settings(train__steps=last + 2))
    assert (again["steps"], again["plateau"], "ended_by" in again) == (last + 2, "solved", False)
    held_out = CheckpointStore(out, 0, print).peek().progress.health.held_out
    assert (held_out.step, held_out.samples) == (last + 1, last + 2)
