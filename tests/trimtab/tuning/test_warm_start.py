"""What one run teaches the next. The runs are simulated, some of them with a network that really learns."""

import json
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import optuna
import pytest

from controller.adaptation import adapted
from controller.policy import Policy
from tests.scenarios import Run, changed, scenario
from tests.trimtab.commands import trimtab
from trimtab.config.job import Job
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import as_toml
from trimtab.records.run_folder import RunFolder
from trimtab.records.step_record import StepRecord
from trimtab.simulation.simulate import simulate
from trimtab.tuning import production
from trimtab.tuning.past_run import PastRun, steps_of
from trimtab.tuning.reward_curve import RewardCurve
from trimtab.tuning.tune import Options, tune
from trimtab.tuning.warm_start import warm_start_of

COLD = {"profile": {"base": "h100-qwen3-8b", "move_s": 100.0}, "start": {"trainers": 14}, "target_progress": 15}
JOB = Job.model_validate({"model": {"name": "m"}, "data": {"path": "d"}})


def learning(rate, hours=0.5):
    learner = {"task": "dense", "learning_rate": rate, "target_reward": 0.6, "max_hours": hours}
    return scenario(first={"response_tokens": 300}, max_tokens=1024, learner=learner, start={"batch_groups": 48})


def folder_of(path, workload, policy):
    folder = RunFolder(path, workload, policy)
    return folder.close(simulate(workload, policy, 0, [folder]))


@cache
def _default_run(rate, hours):
    return Run(learning(rate, hours))


def default_run(rate, hours):
    """A learner's run under the default policy. It is simulated once, and each test gets a copy that it may change."""
    return deepcopy(_default_run(rate, hours))


def lessons(workload, **policy):
    run = Run(workload, **policy)
    return warm_start_of(PastRun.of("the run", run.summary, run.records.steps), Policy.model_validate(policy))


def test_after_one_run_the_next_needs_no_role_move_even_on_half_the_cluster(tmp_path):
    folder_of(tmp_path / "first", cold := scenario(**COLD), Policy())
    result = trimtab("tune", tmp_path / "first", f"--out={tmp_path}/warm.toml", "--trials=0", "--json").json
    warm = load_policy(result["policy"])
    assert (result["trials"], warm.learned.costs.move_s) == (0, pytest.approx(100, rel=0.2))
    assert {"start.trainers", "start.rate_scale", "learned.costs"} <= warm.learned.sources.keys()
    assert all("first" in source for source in warm.learned.sources.values())
    for workload in (cold, scenario(**COLD | {"gpus": 8, "start": {"trainers": 7}})):
        after = simulate(workload, warm, 1)  # by seed, it takes 0.66 to 0.76 of the time
        assert (after["role_moves"], after["hours"] < 0.8 * simulate(workload, Policy(), 1)["hours"]) == (0, True)

    (tmp_path / "half.toml").write_text(as_toml(workload))
    told = trimtab("simulate", "half.toml", "--policy=warm.toml", "--set=target_progress=1", cwd=tmp_path).stderr
    assert "learned on 16 slots, and this run has 8" in told


def test_a_run_that_began_well_gives_the_base_policy(tmp_path):
    start = lessons(scenario(target_progress=30)).policy.start
    good = scenario(target_progress=30, start=start.model_dump(exclude={"lending", "rate_scale"}))
    folder_of(tmp_path / "run", good, load_policy("static"))
    result = tune([tmp_path / "run"], tmp_path / "out.toml", Options(trials=0))
    assert (load_policy(result["policy"]), "nothing to gain" in result["finding"]) == (Policy(), True)


def test_a_rate_that_drifted_little_is_raised_and_the_next_run_learns_sooner():
    slow = learning(3e-4, hours=0.15)
    run = default_run(3e-4, hours=0.15)
    past, plain = PastRun.of("the run", run.summary, run.records.steps), simulate(slow, Policy(), 1)["held_out_reward"]
    taught, for_trials = warm_start_of(past, Policy()), warm_start_of(past, Policy(), checked=True)
    highest = max(step.learning_rate for step in run.records.steps)
    assert highest < 3e-4 * taught.policy.start.rate_scale <= 2 * highest
    assert (for_trials.rate_factor > 3, taught.policy.collapse.max_rollbacks) == (True, 3)
    assert simulate(slow, taught.policy, 1)["held_out_reward"] > plain + 0.05
    assert simulate(slow, for_trials.policy, 1)["held_out_reward"] > plain + 0.1

    larger = past.setting.model_copy(update={"slots": 16 * past.setting.slots})
    assert 3e-4 * adapted(taught.policy, larger, None)[0].start.rate_scale <= 2 * highest


@pytest.mark.parametrize("base", ["default", "autopilot"])
@pytest.mark.parametrize("kind", ["solved early", "solved from the start", "too hard"])
def test_steps_that_trained_nothing_dont_raise_a_warm_start(kind, base):
    """The records are as the last release wrote them: a KL term kept its steps going, at ever higher rates."""
    run = default_run(0.004, hours=0.1)
    learnt = run.records.steps if kind == "solved early" else []
    idle = {"reward_mean": float(kind != "too hard"), "learning_rate": 0.4, "kl_by_lag": {2: (99, 1e-9)}}
    steps = [*learnt, *(changed(run.records.steps[-1], **idle, step=len(learnt) + n) for n in range(1, 200))]
    steps = [changed(step, taught_groups=None) for step in steps]
    taught = warm_start_of(
        replace(PastRun.of("the run", run.summary, run.records.steps), steps=steps), load_policy(base)
    )
    assert 0.004 * taught.policy.start.rate_scale <= 2 * max(step.learning_rate for step in run.records.steps)
    assert kind == "solved early" or taught.policy.start.rate_scale == 1


def test_a_warm_start_obeys_the_jobs_highest_rate_and_takes_no_changed_reward_for_learning():
    run = default_run(3e-4, hours=0.15)
    past = PastRun.of("the run", run.summary, run.records.steps)
    assert warm_start_of(replace(past, max_rate_scale=1.2), Policy()).policy.start.rate_scale == 1.2
    shifted = [changed(step, reward_mean=0.1 + 0.01 * (step.step % 2) + (step.step > 20)) for step in run.records.steps]
    assert warm_start_of(replace(past, steps=shifted), Policy()).policy.start.rate_scale > 1
    assert warm_start_of(replace(past, steps=shifted, rewards_after_step=20), Policy()).policy.start.rate_scale <= 1


def test_the_batch_that_the_gain_chose_during_the_climb_is_kept_and_any_other_is_planned():
    run = default_run(3e-4, hours=0.15)
    past = PastRun.of("the run", run.summary, run.records.steps)
    climbed_by = len(past.steps) // 3

    def batch_after(batch_at, **others):
        steps = [
            changed(step, reward_mean=min(step.step / climbed_by, 1), batch_groups=batch_at(step.step), **others)
            for step in past.steps
        ]
        return warm_start_of(replace(past, steps=steps), Policy()).policy.start.batch_groups

    def steered(step):
        return 7 if 1 < step <= climbed_by else 48

    assert batch_after(steered) == 7
    assert batch_after(steered, reward_gain=None) > 7
    assert batch_after(lambda _: 7) == 14


def test_a_rate_that_collapsed_is_lowered():
    run = default_run(0.004, hours=0.05)
    run.records.steps[-1].collapsed = True
    taught = warm_start_of(PastRun.of("the run", run.summary, run.records.steps), Policy())
    assert taught.rate_factor < 0.5
    assert "collapsed" in taught.policy.learned.sources["start.rate_scale"]


def test_a_rate_that_collapsed_in_its_warm_up_is_lowered_from_what_the_run_really_had():
    run = default_run(0.004, hours=0.05)
    for step in run.records.steps:
        step.schedule_scale = step.step / 89
        step.learning_rate = 0.004 * step.step / 89
        step.kl_by_lag = {}
    run.records.steps[-1].collapsed = True
    pinned = Policy.model_validate({"batch_groups": {"mode": "pinned"}})
    taught = warm_start_of(PastRun.of("the run", run.summary, run.records.steps), pinned)
    assert 0.004 * taught.policy.start.rate_scale < run.records.steps[-1].learning_rate / 2


def test_a_collapse_that_was_undone_on_the_last_step_still_counts(tmp_path):
    kept, undone = [{"step": 1, "rollbacks": 0}], [{"step": 2, "rollbacks": 0}, {"step": 3, "rollbacks": 1}]
    (tmp_path / "logs").mkdir()
    for name, records in (("steps.jsonl", kept), ("logs/undone-steps.jsonl", [undone[0], *undone])):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    kept, undone = ([StepRecord(**step) for step in steps] for steps in (kept, undone))
    assert (steps_of(tmp_path, {"rollbacks": 1}), steps_of(tmp_path, {"rollbacks": 0})) == (kept + undone, kept)


def test_what_the_base_policy_pins_stays_the_jobs():
    start = lessons(learning(3e-4, hours=0.05), **load_policy("conservative").model_dump()).policy.start
    assert (start.batch_groups, start.max_staleness, start.rate_scale) == (None, None, None)
    assert start.trainers
    pinned = lessons(learning(3e-4, hours=0.05), tune={"start": "pinned"}).policy
    assert (pinned.start, pinned.collapse) == (Policy().start, Policy().collapse)
    narrowed = lessons(learning(3e-4, hours=0.15), tune={"start.rate_scale": [0.5, 1.5]})
    assert narrowed.policy.start.rate_scale == 1.5


def test_runs_of_a_study_get_faster_by_bounded_steps_and_each_job_has_its_own(tmp_path):
    url, workload, ends = f"sqlite:///{tmp_path}/study.db", learning(4e-4), []
    summaries = {}

    def train(policy):
        key = policy.model_dump_json()
        if key not in summaries:  # the same policy gives the same run
            summaries[key] = folder_of(tmp_path / str(len(ends)), workload, policy)
        summary = summaries[key]
        ends.append((summary["hours"], policy))
        return summary | {"policy_edited": False, "faults": 0}

    scores = [production.run_as_trial(url, "s", JOB, None, train, print)["study"]["score"] for _ in range(4)]
    assert (scores[0], ends[0][1], min(scores[2:]) > 1.5, ends[-1][0] < ends[0][0] / 1.5) == (1, Policy(), True, True)
    second = optuna.load_study(study_name="s", storage=url).trials[1]
    assert Path(second.user_attrs["run_folder"]).is_dir()
    assert second.params["start.rate_scale"] <= 4  # twice the rate of the first run, whose batch had grown
    other = JOB.updated(data={"path": "another"})
    assert production.run_as_trial(url, "s", other, None, train, print)["study"]["score"] == 1
    assert (ends[-1][1].start.rate_scale, ends[-1][1].start.batch_groups) == (None, None)


def test_a_new_job_starts_with_the_layout_of_another_on_the_same_model_and_nothing_that_changes_learning(tmp_path):
    url, runs = f"sqlite:///{tmp_path}/study.db", []

    def first_run(job, response_tokens):
        def train(policy):
            workload = scenario(first={"response_tokens": response_tokens}, **COLD)
            runs.append((policy, folder_of(tmp_path / str(len(runs)), workload, policy)))
            return runs[-1][1] | {"policy_edited": False, "faults": 0}

        assert production.run_as_trial(url, "s", job, None, train, print)["study"]["score"] == 1
        return runs[-1]

    assert first_run(JOB, 1500)[0] == Policy()
    unaided, alone = first_run(JOB.updated(model={"name": "another"}), 2500)
    policy, aided = first_run(JOB.updated(data={"path": "another"}), 2500)
    assert (unaided, aided["hours"] < 0.9 * alone["hours"]) == (Policy(), True)
    assert (policy.start.knobs.keys(), policy.start.rate_scale) == ({"trainers", "concurrency", "lending"}, None)
    assert policy.model_copy(update={"start": unaided.start, "learned": None}) == unaided

    policy, _ = first_run(JOB.updated(data={"path": "a third"}, start={"trainers": 14}), 2500)
    assert (policy.start.knobs.keys(), policy.learned.costs is None) == ({"concurrency"}, False)


def test_a_taught_policy_that_fails_is_not_tried_again(tmp_path):
    url, workload, policies = f"sqlite:///{tmp_path}/study.db", learning(4e-4, hours=0.15), []

    def train(policy):
        policies.append(policy)
        summary = folder_of(tmp_path / str(len(policies)), workload, policy) | {"policy_edited": False, "faults": 0}
        return summary | {"status": "failed" if len(policies) == 2 else "finished"}

    for _ in range(3):
        production.run_as_trial(url, "s", JOB, None, train, print)
    assert policies[2].start.rate_scale < 2 <= policies[1].start.rate_scale


def curve(seconds_to_learn, length_s=20, top=1.0):
    steps = [StepRecord(time_s=t, reward_mean=min(t / seconds_to_learn, top), groups=8) for t in range(1, length_s + 1)]
    return RewardCurve.of(steps)


def test_a_curve_that_learns_sooner_scores_more_and_one_that_stops_short_scores_less():
    assert curve(5).mean_until(20) > curve(10).mean_until(20) > curve(3, top=0.6).mean_until(20)
    assert curve(10, length_s=12).speed_over(curve(20)) == pytest.approx(2, rel=0.05)
    assert curve(3, top=0.3).speed_over(curve(20)) < 0.5
    assert (curve(20).rose, curve(1).rose) == (True, False)
