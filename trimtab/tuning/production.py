"""`trimtab run --study`: an ordinary run as a trial. Runs are costly, so each stays near the job's best run so far."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial

from controller.adaptation import adapted
from controller.policy import Policy
from trimtab.config.job import Job
from trimtab.config.study_address import StudyAddress
from trimtab.live.checkpoints.fingerprints import Fingerprints, code_fingerprints
from trimtab.tuning.past_run import PastRun, steps_of
from trimtab.tuning.reward_curve import RewardCurve, collapsed
from trimtab.tuning.space import MAJOR_KEYS, Range, asked_of, is_pinned, rounded
from trimtab.tuning.study import Study
from trimtab.tuning.warm_start import warm_start_of
from trimtab.tuning.workloads import workload_tag

STRIDE = 1.5
"""A key is searched within this factor of its value in the best run."""
COLLAPSED_SCORE = 0.01
SAME_JOB: dict[str, Any] = {
    "model": True,
    "data": True,
    "reward": {"function", "functions", "weights"},
    "algorithm": True,
    "environment": {"tools", "factory", "agent", "max_turns", "max_turn_tokens", "max_observation_tokens"},
    "rollout": True,
    "cluster": {"slots", "gpus_per_slot"},
}
"""Runs are compared with each other if they agree in these parts of their jobs, and in their fingerprints."""
SAME_COSTS: dict[str, Any] = {
    "model": True,
    "rollout": {"engine"},
    "train": {"minibatches", "reuse"},
    "environment": {"tools", "factory", "agent"},
    "cluster": {"device", "slots", "gpus_per_slot"},
}
"""Jobs that agree in these parts run through the same pipeline, so one's layout is a good start for another."""
LAYOUT = ("trainers", "concurrency", "lending")

Summary = dict[str, Any]


class NoScore(Exception):
    """The run gives no score, so its trial fails. The training itself may have succeeded."""


def run_as_trial(
    url: str,
    name: str,
    job: Job,
    base: Policy | None,
    train: Callable[[Policy], Summary],
    say: Callable[[str], None],
    fingerprints: Fingerprints | None = None,
) -> Summary:
    """`fingerprints` are by default only those of the job's code."""
    study = Study(StudyAddress.of(url), name, base)
    with study.guarded():
        workload = workload_tag(study, f"run-{_digest(job, SAME_JOB)}", fingerprints or code_fingerprints(job))
    runs = JobRuns(study, workload, job)
    outcome: Summary = {}
    report: dict[str, Any] = {"url": str(study.address), "name": study.name, "trial": None, "score": None}

    def objective(trial: optuna.Trial) -> float:
        policy, origin = runs.next_policy(trial)
        report["trial"] = trial.number
        say(f"This run is trial {trial.number} of the study {study}, with {origin}.")
        outcome.update(train(policy))
        trial.set_user_attr("run_folder", outcome["run_folder"])
        return runs.score(trial, policy, _past_run(outcome, trial.number), say)

    def record(_: optuna.Study, trial: FrozenTrial) -> None:
        report["score"] = trial.value

    try:
        with study.guarded():
            study.optuna.optimize(objective, 1, callbacks=[record])
    except Exception as error:  # if the run has a summary, return it whatever went wrong with the study
        if not outcome:
            raise
        say(f"warning: the run counts as a failed trial: {study.address.scrubbed(str(error))}")
    return outcome | {"study": report}


class JobRuns:
    """The runs of one job in a study. Each keeps its reward curve, and the policy that was learned from it."""

    def __init__(self, study: Study, workload: str, job: Job) -> None:
        self._study = study
        self._workload = workload
        self._job = job
        self._costs_tag = _digest(job, SAME_COSTS)

    def next_policy(self, trial: optuna.Trial) -> tuple[Policy, str]:
        """Returns the trial's policy, and where it comes from in words. It stores the policy in the trial."""
        policy, origin = self._choose_policy(trial)
        notes = {
            "values": self._study.space.values(policy),
            "policy": policy.model_dump(),
            "workload": self._workload,
            "costs_tag": self._costs_tag,
            "real_run": True,
        }
        for key, value in notes.items():
            trial.set_user_attr(key, value)
        return policy, origin

    def _choose_policy(self, trial: optuna.Trial) -> tuple[Policy, str]:
        """The best run's warm start, if no run has tried that yet. Otherwise the best run's policy, a little changed.

        The rate stays within the warm start's limits, and below a third of any that has collapsed.
        """
        runs = self._runs()
        if not runs:
            return self._first_policy()
        sound = [run for run in runs if not run.user_attrs["collapsed"]]
        best = max(sound, key=lambda run: (run.value or 0, run.number)) if sound else runs[-1]
        trials = self._study.trials_of(self._workload)  # failed ones too
        tried = any(each.user_attrs.get("taught_by") == best.number for each in trials)
        if sound and tried:
            return self._suggested(trial, best, "began", STRIDE), f"a policy near that of trial {best.number}"
        trial.set_user_attr("taught_by", best.number)
        return self._suggested(trial, best, "taught", 1.0), f"what trial {best.number} taught"

    def _first_policy(self) -> tuple[Policy, str]:
        """A new job takes the costs and the layout from another job's latest sound run, where nothing else gives them.

        That job's batch, staleness limit and rate suited its own task, and could harm this one's model.
        """
        base = self._study.space.base
        policy = base if base.learned else self._study.chosen
        others = [
            run
            for run in self._study.trials(optuna.trial.TrialState.COMPLETE)
            if run.user_attrs.get("costs_tag") == self._costs_tag and not run.user_attrs["collapsed"]
        ]
        if policy.learned or policy.start != Policy().start or not others:
            return policy, "the best known policy"
        taught = self._study.stored_policy(others[-1].user_attrs["taught"])
        assert taught.learned
        if not taught.learned.costs:
            return policy, "the best known policy"
        own = self._job.start.model_dump(exclude_none=True)
        keys = [f"start.{knob}" for knob in LAYOUT if knob not in own]
        if "trainers" in own:  # whether lending pays depends on the split
            keys.remove("start.lending")
        sources = {key: source for key, source in taught.learned.sources.items() if key in (*keys, "learned.costs")}
        learned = taught.learned.model_copy(update={"noise_groups": None, "highest_rate": None, "sources": sources})
        policy = policy.changed({key: taught.get(key) for key in keys}).model_copy(update={"learned": learned})
        return policy, f"the costs and the layout of trial {others[-1].number}, which trained the same model"

    def score(self, trial: optuna.Trial, policy: Policy, run: PastRun, say: Callable[[str], None]) -> float:
        """The run's speed over that of the job's first run whose reward rose. Until there is one, runs score 1."""
        warm = warm_start_of(run, policy)
        curve = RewardCurve.of(run.steps)
        has_collapsed = collapsed(run.steps)
        cluster = [run.setting.slots, run.setting.hardware]
        began: dict[str, float] = {
            f"start.{knob}": run.knobs[0].get(knob) for knob in warm.policy.start.knobs if knob != "lending"
        }
        if warm.sets_rate:
            began["start.rate_scale"] = rounded(warm.policy.get("start.rate_scale") / warm.rate_factor)
        notes = {
            "curve": curve,
            "collapsed": has_collapsed,
            "cluster": cluster,
            "taught": warm.policy.model_dump(),
            "began": warm.policy.changed(began).model_dump(),
            "highest_rate": warm.highest_scale * run.setting.learning_rate,
        }
        earlier = [each for each in self._runs(cluster) if not each.user_attrs["collapsed"]]
        for key, value in notes.items():
            trial.set_user_attr(key, value)
        if has_collapsed:
            say("The run collapsed, so later runs of this job won't start from its policy.")
            return COLLAPSED_SCORE
        for each in earlier:
            reference = RewardCurve(*each.user_attrs["curve"])
            if reference.rose:
                speed = curve.speed_over(reference)
                say(f"This run reached the rewards of trial {each.number} {speed:.2f} times as fast as that did.")
                return speed
        return 1.0

    def _runs(self, cluster: list[Any] | None = None) -> list[FrozenTrial]:
        """The scored runs on one cluster, whose speeds can be compared. By default it is that of the latest run."""
        runs = self._study.trials_of(self._workload, optuna.trial.TrialState.COMPLETE)
        return [run for run in runs if run.user_attrs["cluster"] == (cluster or runs[-1].user_attrs["cluster"])]

    def _suggested(self, trial: optuna.Trial, best: FrozenTrial, which: str, stride: float) -> Policy:
        """Lets Optuna choose each major key within a factor of `stride`, and within the range that it may have."""
        policy = self._study.stored_policy(best.user_attrs[which])
        assert policy.learned
        policy, _ = adapted(policy, policy.learned, None)
        ranges = {}
        for key, allowed in self._allowed(policy, best).items():
            value = min(max(policy.get(key), allowed.low), allowed.high)
            low, high = max(allowed.low, value / stride), min(allowed.high, value * stride)
            if allowed.whole:
                low, high = math.floor(low), math.ceil(high)
            ranges[key] = allowed._replace(low=low, high=high)
        values = {key: each.suggest(trial, key) for key, each in ranges.items()}
        origin = f"searched: trial {trial.number} of the study {self._study.name}"
        sources = dict.fromkeys((key for key, value in values.items() if value != policy.get(key)), origin)
        return policy.changed(values | {"learned.sources": policy.get("learned.sources") | sources})

    def _allowed(self, policy: Policy, best: FrozenTrial) -> dict[str, Range]:
        ranges = {key: each for key, each in self._study.space.judged(True).items() if key in MAJOR_KEYS}
        if policy.start.batch_groups and policy.mode("batch_groups") == "auto":
            ranges["start.batch_groups"] = Range.of("start.batch_groups", 2, 2**20)
        runs = [run for run in self._study.trials_of(self._workload) if run.user_attrs.get("collapsed")]
        key = "learning_rate.kl_budget"
        if runs and key in ranges:  # it is the budget that sets autopilot's rate
            most = min(run.user_attrs["taught"]["learning_rate"]["kl_budget"] for run in runs)
            ranges[key] = Range.of(key, min(ranges[key].low, most), most)
        if policy.start.rate_scale and policy.learning_rate.bounds != (1.0, 1.0):
            highest = min(run.user_attrs["highest_rate"] for run in (best, *runs)) / policy.get("learned.learning_rate")
            ranges["start.rate_scale"] = Range.of("start.rate_scale", min(1e-6, highest), highest)
        for key, each in ranges.items():
            ends = asked_of(policy, key)
            if isinstance(ends, list):
                ranges[key] = each._replace(low=min(ends[0], each.high), high=min(ends[1], each.high))
        return {key: each for key, each in ranges.items() if not is_pinned(policy, key)}


def _digest(job: Job, parts: dict[str, Any]) -> str:
    settings = job.model_dump_json(include=parts, exclude_defaults=True)  # a later release's new keys don't count
    return hashlib.sha256(settings.encode()).hexdigest()[:12]


def _past_run(summary: Summary, number: int) -> PastRun:
    """A collapse counts however the run ended, since a user who sees one is likely to interrupt the run."""
    if not (summary.get("collapsed") or summary.get("rollbacks")):
        if summary["status"] != "finished":
            raise NoScore(f"its status is {summary['status']}")
        if summary["policy_edited"]:
            raise NoScore("its policy was edited while it ran")
        if summary["faults"]:
            raise NoScore("it lost a worker, so its speed says little of its policy")
    steps = steps_of(Path(summary["run_folder"]), summary)
    if not steps:
        raise NoScore("it took no step")
    return PastRun.of(f"trial {number}", summary, steps)
