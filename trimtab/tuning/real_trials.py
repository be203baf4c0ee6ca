"""A job file as a tuning source: each trial is a real run, and all runs get the same time."""

from concurrent.futures import Future
from pathlib import Path
from statistics import geometric_mean
from typing import Literal

from optuna import TrialPruned

from controller.policy import Policy
from trimtab.config.job import Eval, Job, Monitor
from trimtab.errors import InputError, RunError
from trimtab.records.step_record import StepRecord
from trimtab.simulation.calibration.learning import noise_groups
from trimtab.tuning.estimator import goodput
from trimtab.tuning.past_run import PastRun
from trimtab.tuning.reward_curve import RewardCurve, collapsed
from trimtab.tuning.sources import Report, TrialScore, behaviour_of
from trimtab.tuning.trial_pool import TrialPool
from trimtab.tuning.trial_process import Ended, Order

Objective = Literal["reward", "goodput", "eval"]

REPORTED_SHARES = (0.4, 0.6, 0.8)
"""A trial tells the pruner how it is doing after these shares of its time."""
SMALLEST_REWARD = 0.1
SMALLEST_GAIN = 0.01


class RealRuns:
    simulated = False
    learns = True

    def __init__(self, path: Path, job: Job, seconds: float, objective: Objective, pool: TrialPool) -> None:
        if objective == "eval" and not job.eval.given:
            raise InputError(f"--objective eval needs a held-out set, and {path} has no eval.path")
        self.path = path
        self._seconds = seconds
        self._objective = objective
        self._pool = pool
        ends = {"steps": None, "max_groups": None, "epochs": None, "target_reward": None, "max_time_s": seconds}
        overrides = {"monitor": Monitor(), "eval": job.eval if objective == "eval" else Eval()}
        job = job.updated(train={**ends, "keep_checkpoints": 0}).model_copy(update=overrides)
        self.identity = f"{job.model_dump_json(exclude_defaults=True)} {objective}"
        self.score_name = {"reward": "mean reward", "goodput": "goodput", "eval": "held-out reward"}[objective]
        # A trial stands for the opening of a long run, so its rate doesn't decay. A fault would spoil its timing.
        opening = {"schedule": "constant", "final_rate_share": 0.0, "keep_best": False, "keep_model_every_steps": None}
        self.job = job.updated(train=dict(opening), cluster={"max_recoveries": 0})
        if job.eval.given:  # only the last evaluation counts, so the others must not take the trial's time
            self.job = self.job.updated(eval={"overlap": True, "every_steps": 10**9})
        self._ended: dict[tuple[str, int, float], Ended] = {}
        self._noise_groups: float | None = None

    def measure(self, policy: Policy, seed: int, length: float = 1, report: Report | None = None) -> Future[TrialScore]:
        """Runs the job in the calling thread, and returns a future that is already done."""
        summary, steps = self._run(policy, seed, length * self._seconds, report)
        if self._objective == "eval":
            value = summary.get("eval_reward_last")
            if value is None:
                raise RunError(f"a run of {self.path} gave no score: its last evaluation failed")
        elif self._objective == "reward" and collapsed(steps):  # its early lead is worth nothing
            value = min(RewardCurve.of(steps).ends)
        else:
            value = self._value(steps, length * self._seconds)
        done: Future[TrialScore] = Future()
        done.set_result(TrialScore(value, collapsed(steps)))
        return done

    def gain(self, ours: float, theirs: float) -> float:
        """The ratio of two values. A reward may be zero or negative, so there it is computed from their difference."""
        if self._objective == "goodput":
            return ours / theirs
        return max(1 + (ours - theirs) / max(abs(theirs), SMALLEST_REWARD), SMALLEST_GAIN)

    def past_run(self, policy: Policy) -> PastRun:
        return PastRun.of("the first trial", *self._run(policy, 0, self._seconds, None))

    def _value(self, steps: list[StepRecord], time_s: float) -> float:
        if self._objective != "goodput":
            return RewardCurve.of(steps).mean_until(time_s)
        if self._noise_groups is None:  # the first run's noise scale scores them all
            self._noise_groups = noise_groups(steps) or geometric_mean(step.groups for step in steps)
        return goodput([step for step in steps if step.time_s <= time_s] or steps[:1], self._noise_groups)

    def _run(self, policy: Policy, seed: int, seconds: float, report: Report | None) -> Ended:
        key = behaviour_of(policy), seed, seconds
        if key in self._ended:
            return self._ended[key]
        rival = self._ended.get((behaviour_of(Policy()), seed, seconds))
        due = list(enumerate(REPORTED_SHARES))
        pruned = False

        def should_stop(steps: list[StepRecord]) -> bool:
            nonlocal pruned
            if not (report and rival):
                return False
            while due and not pruned:
                stage, share = due[0]
                time_s = share * seconds
                if steps[-1].time_s < time_s:
                    break
                due.pop(0)
                pruned = report(stage, self.gain(self._value(steps, time_s), self._value(rival.steps, time_s)))
            return pruned

        try:
            with self._pool.lease(self.job, self.path.parent) as client:
                ended = client.run(Order(policy, seed, seconds), should_stop)
                if ended.summary["faults"]:
                    raise RunError("it lost a worker")
                if not pruned and ended.summary["status"] != "finished":
                    raise RunError("it was interrupted")
        except RunError as error:
            raise RunError(f"a run of {self.path} gave no score: {error}") from None
        if pruned:
            raise TrialPruned
        self._ended[key] = ended
        return ended
