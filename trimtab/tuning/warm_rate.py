"""Works out from one run's rewards, drift and collapses which learning rate the next should start with."""

import math
from statistics import median
from typing import NamedTuple

from controller.model.goodput import ideal_rate_scale
from controller.policy import Policy
from controller.rate import AFTER_COLLAPSE, MAX_ERROR_FACTOR, kl_budget
from controller.signals.drift import DriftSignals
from controller.watchdog.vitals import Vitals
from trimtab.records.step_record import StepRecord
from trimtab.tuning.past_run import PastRun

FIXED_RATE_MARGIN = 0.5
"""A rate that the drift will not steer is raised only to this share of what the KL budget allows."""
UNCHECKED_REACH = 2.0
"""Unless a trial checks it, a run starts at no more than this multiple of a rate at which the last one learnt."""
CHECKED_REACH = 100.0


class Rate(NamedTuple):
    """Multiples of the job's learning rate: the one to start with, and the highest that the run supports."""

    scale: float
    highest_scale: float
    source: str

    def at_most(self, scale: float, why: str) -> "Rate":
        return Rate(min(self.scale, scale), min(self.highest_scale, scale), why if self.scale > scale else self.source)


def for_batch(policy: Policy, noise: float | None, batch: int, to: int) -> float:
    return ideal_rate_scale(noise, batch, float(to)) if noise and policy.learning_rate.follow_batch else 1.0


def rate_of(run: PastRun, base: Policy, noise: float | None, batch: int, checked: bool = False) -> Rate:
    """The rate for this batch size: what the run used, raised if its drift left room, and lowered if it collapsed.

    `checked` says that trials will try the rate on a model that really learns, before anything is written.
    """
    rate = _suggested(run, base, noise, batch, checked)
    return rate.at_most(run.max_rate_scale, "the job's max_learning_rate") if run.max_rate_scale else rate


def _suggested(run: PastRun, base: Policy, noise: float | None, batch: int, checked: bool) -> Rate:
    def used(steps: list[StepRecord]) -> list[float]:
        return [
            _scale(run, step) / (step.schedule_scale or 1) * for_batch(base, noise, step.batch_groups, batch)
            for step in steps
        ]

    rollbacks = run.steps[-1].rollbacks or 0
    steps = [step for step in run.steps if (step.rollbacks or 0) == rollbacks]  # those since the last rollback
    collapse = next((index for index, step in enumerate(steps) if step.collapsed), None)
    if collapse is not None:
        steps = steps[: collapse + 1]
    trained = [step for step in steps if step.groups_with_gradient]
    rising = run.climb(steps)
    usual = median(used(rising or trained or steps))
    last_step = (rising or steps)[-1].step  # drift says little of a rate once the task is solved
    allowed = _within_budget(run, [step for step in steps if step.step <= last_step], base, noise, batch)
    margin = 1.0 if base.learning_rate.mode == "auto" else FIXED_RATE_MARGIN
    if not checked:  # the budget is a ceiling, and too hot to aim at
        margin = min(margin, math.sqrt(base.learning_rate.ordinary_kl / kl_budget(base, 1.0, batch, noise)))

    if collapse is not None:
        # A run that collapsed in its warm-up never had the full rate.
        warmed_up_to = max(step.schedule_scale or 1 for step in run.steps if step.step <= steps[-1].step)
        scale = min(AFTER_COLLAPSE * warmed_up_to * max(used(trained or steps)), allowed or math.inf)
        rate = Rate(scale, scale, f"lowered, as {run.name} collapsed")
    elif rollbacks:
        rate = Rate(usual, usual, f"the rate that {run.name} went on with after it collapsed")
    elif allowed and margin * allowed > usual:
        rate = Rate(margin * allowed, allowed, f"raised, as {run.name} drifted little")
    else:
        rate = Rate(usual, max(usual, allowed or usual), f"the rate that {run.name} used")

    if checked:
        return rate.at_most(CHECKED_REACH * usual, rate.source)
    if rising:
        learnt_at = median(_scale(run, step) for step in rising)
        highest = max(UNCHECKED_REACH * learnt_at, min(usual, 1.0))  # the job's own rate needs no evidence
        return rate.at_most(highest, f"{UNCHECKED_REACH:g} times the rate at which {run.name} learnt")
    if run.learnt:
        return rate.at_most(min(usual, 1.0), f"not raised, as the reward of {run.name} did not clearly rise")
    return rate.at_most(usual, f"the rate that {run.name} used")


def _scale(run: PastRun, step: StepRecord) -> float:
    """The multiple of the job's rate that a step really had."""
    return step.learning_rate / run.setting.learning_rate


def _within_budget(
    run: PastRun, steps: list[StepRecord], base: Policy, noise: float | None, batch: int
) -> float | None:
    """The multiple of the job's rate at which the median clear reading would have used up the KL budget."""
    drift = DriftSignals()
    vitals = Vitals()
    scales = []
    for step in steps:
        number = step.step
        scale = _scale(run, step) if step.groups_with_gradient else 0.0
        if step.update_kl:
            kl, floor = step.update_kl
            drift = drift.add_direct(kl, floor, number, base.estimation, scale)
        else:
            drift = drift.add(step.kl_by_lag, number, step.staleness_mean, base.estimation, scale)
        vitals = vitals.with_entropy(step.entropy, number)
        is_fresh = drift.log_step_kl.step == number
        if drift.step_kl and is_fresh and drift.error_factor <= MAX_ERROR_FACTOR and vitals.entropy.lowest:
            scales.append(math.sqrt(kl_budget(base, vitals.entropy.lowest, batch, noise) / drift.step_kl))
    return median(scales) if scales else None
