"""Going back from a collapse, and forward again after a false alarm."""

import shutil
from dataclasses import replace

import pytest

from controller.policy import Policy
from tests.trimtab.commands import records
from tests.trimtab.live.checkpoints.folders import progress_at, write_checkpoint
from trimtab.errors import InputError
from trimtab.live.checkpoints.rollbacks import Rollbacks
from trimtab.live.checkpoints.store import CheckpointStore
from trimtab.live.export import export
from trimtab.records.run_folder import RunFolder


class Run:
    def __init__(self, path):
        self.folder, self.store = RunFolder(path, Policy(), Policy()), CheckpointStore(path, 9, print)
        self.rollbacks, self.scale = Rollbacks(self.folder, self.store), 1.0

    def train(self, until, attempt, **health):
        """Takes steps from the latest checkpoint, and writes a checkpoint and a model after every tenth."""
        start = latest.progress if (latest := self.store.latest()) else progress_at(0)
        self.folder.rewind(start.records)
        for step in range(start.step + 1, until + 1):
            self.folder.append("steps", {"step": step, "attempt": attempt})
            if step % 10 == 0:
                progress = self.rollbacks.applied_to(progress_at(step, **(health if step == until else {})))
                write_checkpoint(self.store, progress, self.folder)
                (self.folder.path / f"models/step-{step:06}").mkdir(parents=True)

    def collapse(self, at, healthy_step, attempt):
        self.train(at, attempt, collapse="it fell", healthy_step=healthy_step)
        state = replace(self.store.latest().progress.controller, rate_cap=self.scale / 3)
        self.rollbacks.go_back(at, 0.0, state, self.scale)
        self.scale /= 3


def test_a_false_alarm_brings_back_the_checkpoints_models_records_and_rate(tmp_path):
    run = Run(tmp_path)
    run.collapse(at=20, healthy_step=12, attempt="a real collapse")
    run.collapse(at=50, healthy_step=35, attempt="a false alarm")
    run.collapse(at=50, healthy_step=35, attempt="the same again")
    assert run.store.steps() == [10, 20, 30]
    run.train(40, "after it")
    assert run.rollbacks.dismiss_alarm() == 30, "a model/ from after this step is set aside"

    resumed = run.rollbacks.applied_to(run.store.latest().progress)
    assert (run.store.steps(), resumed.health.collapse, resumed.health.healthy_step) == ([10, 20, 30, 40, 50], None, 50)
    state = resumed.controller
    assert (state.rollbacks, state.rate_cap, state.learning_rate_scale) == (1, 1 / 3, 1 / 3)
    assert len(records(tmp_path / "rollbacks.jsonl")) == 1
    steps = records(tmp_path / "steps.jsonl")
    assert [step["step"] for step in steps] == list(range(1, 51))
    assert {step["attempt"] for step in steps[30:]} == {"the same again"}
    for kind in ("checkpoints", "models"):
        assert ((tmp_path / kind / "step-000050").exists(), len(list((tmp_path / kind).iterdir()))) == (True, 9)


def test_a_run_that_never_collapsed_has_no_alarm_to_dismiss(tmp_path):
    run = Run(tmp_path)
    run.train(10, "sound")
    with pytest.raises(InputError, match="no checkpoint of a collapse"):
        run.rollbacks.dismiss_alarm()


def test_export_gives_the_good_step_of_a_run_that_was_killed_in_a_collapse(tmp_path, job):
    run = Run(tmp_path / "run")
    shutil.copy(job, tmp_path / "run")
    run.train(30, "the only one", collapse="it fell", healthy_step=15)
    assert export(tmp_path / "run", tmp_path / "good", None, print)["step"] == 10
    assert export(tmp_path / "run", tmp_path / "asked-for", "30", print)["step"] == 30


def test_export_gives_the_good_step_even_if_no_checkpoint_shows_the_collapse(tmp_path, job):
    run = Run(tmp_path / "run")
    shutil.copy(job, tmp_path / "run")
    run.train(20, "the only one", healthy_step=15)
    run.folder.append("steps", {"step": 35, "collapsed": True})
    (tmp_path / "run/models/step-000035").mkdir()
    assert export(tmp_path / "run", tmp_path / "good", None, print)["step"] == 10
