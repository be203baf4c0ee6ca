"""The short version of `benchmarks/faults.py`, and the budget that ends a run whose faults recur."""

import pytest

from benchmarks.faults import Fault, survive
from controller.policy import Policy
from trimtab.cluster.faults import Faults
from trimtab.errors import RunError
from trimtab.records.reading import read_records
from trimtab.records.run_folder import RunFolder


@pytest.mark.usefixtures("warm_workers")
def test_a_run_finishes_whole_through_kills_hangs_and_reward_errors(tmp_path):
    faults = [
        Fault("kill", "sync", 2),
        Fault("raise", "any", 0),
        Fault("kill", "move", 0),
        Fault("freeze", "any", 2),
        Fault("nan", "any", 0),
        Fault("kill", "checkpoint", 0),
    ]
    outcome = survive(tmp_path, faults, seed=0)
    assert outcome.broken_laws == [], (tmp_path / "terminal.log").read_text()
    assert outcome.injected == faults
    assert {"sampler", "trainer"} <= {kind for kind, _ in outcome.recoveries}
    assert "it stopped answering" in (tmp_path / "run/faults.jsonl").read_text()


@pytest.mark.slow
def test_a_run_that_keeps_no_checkpoints_outlives_its_terminal_its_ray_and_a_poisonous_prompt(tmp_path):
    kinds = ("kill", "terminate-all", "raylet", "hangup")
    outcome = survive(tmp_path, faults := [Fault(kind, "any", 0) for kind in kinds], seed=1, poisoned=True)
    said = (tmp_path / "terminal.log").read_text()
    assert (outcome.broken_laws, outcome.injected) == ([], faults), said
    poisonous = len((tmp_path / "train.jsonl").read_text().splitlines()) - 1
    assert f"row {poisonous} is left out for the rest of the run" in said
    assert not (tmp_path / "run/checkpoints").exists()


def test_steps_that_are_only_taken_again_dont_renew_the_budget(tmp_path):
    faults = Faults(RunFolder(tmp_path, Policy(), Policy()), max_recoveries=2, say=print)
    for step in (1, 2, 3, 3):
        faults.reached(step, 0.0)
        faults.found("a rank died")
        faults.settle()
        faults.reached(0, 0.0)
    faults.reached(3, 0.0)
    with pytest.raises(RunError, match="3 faults with no new step"):
        faults.found("a rank died")
    assert len(read_records(tmp_path / "faults.jsonl")) == 4
