"""Tuning on real runs: the whole loop, and what keeps a run's score honest."""

import contextlib

import optuna
import pytest
from optuna.trial import TrialState

from controller.policy import Policy
from tests.trimtab.commands import Command, records, settings, trimtab
from tests.trimtab.tuning.test_warm_start import JOB
from trimtab.config.job import load_job
from trimtab.config.policy_file import load_policy
from trimtab.records.step_record import StepRecord
from trimtab.tuning import production
from trimtab.tuning.estimator import goodput
from trimtab.tuning.real_trials import RealRuns
from trimtab.tuning.trial_pool import TrialPool
from trimtab.tuning.trial_process import Order

SHORT = settings(cluster__slots=1, train__max_groups=56)
COUNTING_REWARD = """
calls = 0

def score(response, answer):
    global calls
    calls += 1
    return (response.split("=")[-1].strip() == answer) + len(response) / 100 + (calls > 64)
"""


def test_a_run_of_a_study_starts_from_what_the_last_one_measured(job, tmp_path):
    (base := tmp_path / "base.toml").write_text("start.rate_scale = 1.5")
    study = f"--study={tmp_path}/study.db", f"--policy={base}"
    first, second = (trimtab("run", job, f"--out={tmp_path}/{n}", *study, "--json", *SHORT) for n in range(2))
    trials = optuna.load_study(study_name="trimtab", storage=f"sqlite:///{tmp_path}/study.db").trials
    assert [trial.value for trial in trials] == [1, second.json["study"]["score"]]
    assert load_policy(str(tmp_path / "0/policy.toml")) == load_policy(str(base))
    taught, step = load_policy(str(tmp_path / "1/policy.toml")), records(tmp_path / "1/steps.jsonl")[0]
    assert taught.learned.architecture == first.json["setting"]["architecture"]
    assert step["learning_rate"] == pytest.approx(2e-5 * taught.start.rate_scale)
    highest = max(each["learning_rate"] for each in records(tmp_path / "0/steps.jsonl"))
    assert (step["learning_rate"] <= 2 * highest, step["batch_groups"]) == (True, taught.start.batch_groups)
    assert "In place of the job's values" in second.stderr
    copied = trimtab("run", job, f"--out={tmp_path}/0", "--resume", *SHORT, "--set=train.learning_rate=3e-4")
    assert (copied.status, "set it back to 2e-05" in copied.stderr) == (2, True)


@pytest.mark.usefixtures("warm_workers")
def test_trials_share_their_workers_and_nothing_else(job):
    job.with_name("rewards.py").write_text(COUNTING_REWARD)
    keys = ["cluster.slots=1", "start.max_staleness=0", "train.max_groups=16", "train.learning_rate=1e-3"]
    loaded, static = load_job(job, [*keys, "train.keep_checkpoints=0"]), load_policy("static")

    def trial(seed):
        with pool.lease(loaded, job.parent) as runner:
            steps = runner.run(Order(static, seed, 60), lambda _: False).steps
        return runner, [(step.prompt_ids, step.reward_mean, round(step.grad_norm, 3)) for step in steps]

    with contextlib.closing(TrialPool()) as pool:
        (runner, first), (_, other), (same_runner, again) = trial(0), trial(1), trial(0)
        assert (runner is same_runner, len(first), again == first, other[0] != first[0]) == (True, 2, True, True)
        assert other[0][1] < other[1][1], "the reward's own state starts afresh"
    assert not list(job.parent.glob(".trial-*"))


@pytest.mark.slow
def test_a_real_trial_stops_when_the_pruner_says_so(job):
    with contextlib.closing(TrialPool()) as pool:
        runs, static = RealRuns(job, load_job(job, ["cluster.slots=1"]), 3, "reward", pool), load_policy("static")
        assert runs.measure(Policy(), 0).result().value > 0
        stages = []
        with pytest.raises(optuna.TrialPruned):
            runs.measure(static, 0, report=lambda stage, _: stages.append(stage) or True)
        assert stages == [0]
        assert runs.measure(static, 1).result().value > 0


@pytest.mark.slow
def test_tuning_a_job_finds_a_higher_rate(job, tmp_path):
    job.write_text(job.read_text().replace("slots = 4", "slots = 2"))
    result = trimtab("tune", job, f"--out={tmp_path}/tuned.toml", "--trials=3", "--trial-s=8", "--json").json
    assert (result["simulated"], result["held_out_gain"] > 1.2) == (False, True)
    assert load_policy(result["policy"]).start.rate_scale > 2


@pytest.mark.slow
def test_killing_a_search_of_real_runs_leaves_no_process(job, tmp_path):
    command = Command("tune", job, f"--out={tmp_path}/tuned.toml", "--trials=3", "--trial-s=3", cold=True)
    assert command.process.stderr.readline().startswith("Trials: 1 ")
    assert (command.kill_and_find_survivors(), list(job.parent.glob(".trial-*"))) == ([], [])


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
            production.run_as_trial(url, "trimtab", JOB, None, train, print)
    else:
        assert production.run_as_trial(url, "trimtab", JOB, None, train, print)["study"]["score"] is None
    assert [trial.state for trial in optuna.load_study(study_name="trimtab", storage=url).trials] == [TrialState.FAIL]


def test_the_estimator_gives_nothing_for_huge_steps_or_for_lag():
    def score(groups, lag=0.0, ess=1.0):
        steps = 256 // groups
        return goodput([StepRecord(groups=groups, staleness_mean=lag, ess=ess, time_s=100)] * steps, 16)

    assert score(256) < score(16) < score(1) < 256 / 16 / 100
    assert score(16, lag=4, ess=0.8) < score(16, lag=4) < score(16)
