"""Tuning on real runs: the whole loop, and what keeps a run's score honest."""

import optuna
import pytest
from optuna.trial import TrialState

from controller.policy import Policy
from tests.trimtab.commands import settings, trimtab
from trimtab.job import load_job
from trimtab.steering.policy_file import load_policy
from trimtab.tuning import production
from trimtab.tuning.estimator import goodput
from trimtab.tuning.real_trials import RealRuns
from trimtab.tuning.space import Space

SHORT = settings(cluster__slots=2, train__max_groups=160)


def test_run_tune_and_run_again_in_one_study(job, tmp_path):
    study = f"--study={tmp_path}/study.db"
    first = trimtab("run", job, f"--out={tmp_path}/first", study, "--json", *SHORT).json
    tuned = trimtab("tune", tmp_path / "first", f"--out={tmp_path}/tuned.toml", study, "--trials=4", "--json").json
    second = trimtab(
        "run", job, f"--out={tmp_path}/second", f"--policy={tuned['policy']}", study, "--json", *SHORT
    ).json

    assert (first["study"]["trial"], tuned["trials"], second["study"]["trial"]) == (0, 5, 5)
    trials = optuna.load_study(study_name="trimtab", storage=f"sqlite:///{tmp_path}/study.db").trials
    assert [trials[0].value, trials[5].value] == [first["study"]["score"], second["study"]["score"]]
    assert all(0.2 < trials[number].value < 5 for number in (0, 5))
    assert load_policy(str(tmp_path / "first/policy.toml")) == Policy()
    best, tried = (
        Space(Policy()).values(load_policy(str(tmp_path / name))) for name in ("tuned.toml", "second/policy.toml")
    )
    assert 1 <= sum(best[key] != tried[key] for key in best) <= production.KEYS_VARIED
    assert trials[5].params == tried


@pytest.mark.slow
def test_a_real_trial_that_is_clearly_behind_is_pruned(job):
    runs = RealRuns(job, load_job(job, ["cluster.slots=1", "start.batch_groups=16"]), 8, "goodput")
    assert runs.speed(Policy(), 0, may_prune=True).result() > 0
    crawling = Policy.model_validate({"concurrency": {"mode": "pinned", "value": 1}})
    with pytest.raises(optuna.TrialPruned):
        runs.speed(crawling, 0, may_prune=True)
    assert not list(job.parent.glob(".trial-*"))


@pytest.mark.parametrize(
    "ending", [{"status": "failed"}, {"status": "interrupted"}, {"policy_edited": True}, {"faults": 1}, None]
)
def test_a_run_that_crashed_or_was_disturbed_is_a_failed_trial(tmp_path, ending):
    def train(_):
        if ending is None:
            raise MemoryError
        return {"status": "finished", "policy_edited": False, "faults": 0, "run_folder": str(tmp_path)} | ending

    url = f"sqlite:///{tmp_path}/study.db"
    if ending is None:
        with pytest.raises(MemoryError):
            production.run_as_trial(url, "trimtab", None, train, print)
    else:
        assert production.run_as_trial(url, "trimtab", None, train, print)["study"]["score"] is None
    assert [trial.state for trial in optuna.load_study(study_name="trimtab", storage=url).trials] == [TrialState.FAIL]


def test_the_estimator_gives_nothing_for_huge_steps_or_for_lag():
    def score(groups, lag=0.0, ess=1.0):
        steps = 256 // groups
        return goodput([{"groups": groups, "staleness_mean": lag, "ess": ess, "time_s": 100}] * steps, 16)

    assert score(256) < score(16) < score(1) < 256 / 16 / 100
    assert score(16, lag=4, ess=0.8) < score(16, lag=4) < score(16)
