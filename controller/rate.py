"""Sets the learning rate, as a multiple of the job's. It falls at once, and rises only on evidence.

Under any policy, the rate rises only in a step in which the reward moved the weights, and never under an alarm.

In `job` mode the job's rate is right for the job's batch, and is scaled for another. It may always come back to the
job's rate, but goes beyond that only if the noise scale has been measured.

In `auto` mode one step may move the model by at most a KL budget, which is a share of the lowest entropy so far.
The run starts far below the job's rate. If its first steps show no drift, it goes to the job's rate and stays there.
Any other rise needs a clear reading from this very step, and goes only as far as the cautious end of that reading
allows. Beyond the job's rate it is a doubling at most, and waits until the last rise has been seen to be healthy.
The budget is a ceiling, and too hot to aim at, so there the rate aims only at the KL of an ordinary step.

Adam takes a whole step however few groups have a gradient, so a high rate goes on harming a model whose task is solved.
What a warm start or `auto` has added to the job's rate therefore shrinks with the share of groups that have one.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from controller.decision import RateChange
from controller.explain import noise_in_words
from controller.knobs import clamp
from controller.model.goodput import signal_share
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State

UNMEASURED_SIGNAL_SHARE = 0.2
SIGNAL_SHARES = (0.05, 0.6)
"""The range within which the KL budget follows the share of a batch's gradient that is signal."""
STEPS_FOR_A_READING = 4
"""After so many steps that had a gradient but showed no drift, the opening at a low rate ends."""
MAX_ERROR_FACTOR = 4.0
"""A step's KL that is known only to within this factor supports no rise."""
DOUBLING = 2.0
WITH_A_NEW_BATCH = 0.3
"""When the batch changes anyway, the rate follows it once it is off by this share of the usual tolerance."""
AFTER_COLLAPSE = 1 / 3
"""After a collapse is undone, the rate stays below this share of the highest that led up to it."""


class Aim(NamedTuple):
    scale: float
    why: str


def set_rate(
    policy: Policy, observation: Observation, batch_groups: int, state: State
) -> tuple[RateChange | None, State]:
    """Take the rate one step toward its target, for the next batch size. Return the change if the target is new."""
    rules = policy.learning_rate
    now = state.learning_rate_scale
    target = state.aimed_rate_scale
    may_rise = observation.taught and not state.signals.health.alarm
    most = now * rules.ramp_factor if may_rise else now

    if rules.mode == "auto":
        target = now  # each rise needs its own evidence, so none is carried over to later steps
        wanted, why = _within_budget(policy, observation, batch_groups, state)
        wanted = min(wanted, most)
    else:
        wanted, why = _for_batch(batch_groups, state)
        if state.rate_mode == "auto":  # the policy was edited, and the job's own rate needs no ramp
            most = wanted = min(wanted, state.base_rate_scale)
        wanted = min(wanted, state.highest_supported_scale(policy) if may_rise else target)

    low, high = state.rate_bounds(policy)
    if low > 1:  # a warm start's bound, which gave way as gradients grew rare, must not force the rate back up
        low = min(low, max(now, 1.0))
    wanted = clamp(wanted, low, high)
    tolerance = rules.tolerance
    if batch_groups != observation.knobs.batch_groups:
        tolerance *= WITH_A_NEW_BATCH
    is_far = abs(math.log(wanted / target)) >= math.log1p(tolerance)
    is_back_at_the_jobs = wanted == state.base_rate_scale and wanted > target
    change = None
    if is_far or is_back_at_the_jobs or not low <= target <= high:
        change = RateChange(target, wanted, why, _gain(target / wanted))
        target = wanted

    scale = max(min(target, most), low)
    rose_at = observation.step if scale > now else state.rate_rose_at
    state = replace(state, learning_rate_scale=scale, rate_target=target, rate_mode=rules.mode, rate_rose_at=rose_at)
    return change, state


def after_collapse(state: State) -> State:
    """Count a rollback, and cap the rate for the rest of the run.

    The cap is on our own multiple, which the job's schedule then lowers further. A run that collapsed during its
    warm-up never had the full rate, so there the cap is on the rate that it really had.
    """
    drift = state.signals.drift
    scales = drift.rate_scales
    if not drift.warming_up:
        steps = zip(scales, drift.schedule_scales, strict=False)
        scales = tuple(scale / schedule for scale, schedule in steps if scale)
    highest = max(scales, default=0.0) or state.learning_rate_scale
    # The remembered rates may include some from before the last rollback, which would leave its cap as it is.
    return state.rolled_back(state.rollbacks + 1, AFTER_COLLAPSE * min(highest, state.rate_cap or highest))


def kl_budget(policy: Policy, lowest_entropy: float, batch_groups: int, noise_groups: float | None) -> float:
    """The KL by which one step may move the model.

    The budget is a share of the entropy, because a model that has become sure of itself shows little KL for even a
    harmful step. It is the lowest entropy so far that counts, because a rising one is a sign of harm. The budget also
    shrinks with the share of the gradient that is signal, as the rest of a step only does harm.
    """
    share = signal_share(float(batch_groups), noise_groups) if noise_groups else UNMEASURED_SIGNAL_SHARE
    return policy.learning_rate.kl_budget * lowest_entropy * clamp(share, *SIGNAL_SHARES)


def _gain(ratio: float) -> float | None:
    """The gain from mending a rate that is this multiple of the best. Far from the best, the parabola says nothing."""
    return 1 / (ratio * (2 - ratio)) - 1 if 0.25 < ratio < 1.75 else None


def _for_batch(batch_groups: int, state: State) -> Aim:
    why = f"the job's rate is for {state.start_batch_groups} groups and the batch is {batch_groups}"
    if noise := state.signals.learning.noise():
        why += f"; {noise_in_words(noise)}"
    return _decayed(Aim(state.rate_scale_for(batch_groups), why), state.base_rate_scale, state)


def _decayed(aim: Aim, raised_by: float, state: State) -> Aim:
    """Lower an aim that is `raised_by` times the job's, as fewer groups have a gradient, but not below the job's."""
    health = state.signals.health
    if raised_by <= 1 or health.gradient_left == 1:
        return aim
    scale = aim.scale * max(health.gradient_left, 1 / raised_by)
    return Aim(scale, f"{aim.why}; only {health.taught_share.mean:.0%} of the groups still have a gradient")


def _within_budget(policy: Policy, observation: Observation, batch_groups: int, state: State) -> Aim:
    signals = state.signals
    now = state.learning_rate_scale
    drift = signals.drift
    entropy = signals.health.lowest_entropy
    if not drift.step_kl or not entropy:
        is_opening = signals.health.teaching.steps < STEPS_FOR_A_READING
        return Aim(now if is_opening else state.base_rate_scale, "no drift can be measured, so the job's rate is used")

    budget = kl_budget(policy, entropy, batch_groups, signals.learning.noise_groups())
    ordinary_kl = policy.learning_rate.ordinary_kl * entropy
    why = (
        f"a step moves the model by a KL of {drift.step_kl * now**2:.2g} "
        f"(within a factor of {drift.error_factor:.1f}); "
        f"an ordinary one has {ordinary_kl:.2g}, and the budget is {budget:.2g}"
    )
    in_budget = math.sqrt(budget / drift.step_kl)
    ordinary = math.sqrt(ordinary_kl / drift.step_kl)

    def aim(factor: float) -> Aim:
        """The aim if a step's KL is `factor` times the likely one."""
        wanted = max(ordinary / math.sqrt(factor), state.base_rate_scale)
        decayed = _decayed(Aim(wanted, why), wanted, state)
        return min(decayed, Aim(in_budget / math.sqrt(factor), why))

    likely = aim(1.0)
    if likely.scale <= now:
        return likely
    if drift.log_step_kl.step != observation.step or drift.error_factor > MAX_ERROR_FACTOR:
        return Aim(now, why)

    if now < state.base_rate_scale:
        ceiling = state.base_rate_scale
    elif _last_rise_is_healthy(observation, state):
        ceiling = DOUBLING * now
    else:
        ceiling = now
    cautious = aim(drift.error_factor)
    return Aim(max(now, min(cautious.scale, ceiling)), why)


def _last_rise_is_healthy(observation: Observation, state: State) -> bool:
    """Whether weights that were trained at the present rate have been sampled, and showed nothing amiss."""
    health = state.signals.health
    if state.signals.drift.warming_up or health.entropy.step != observation.step or not health.may_raise_rate:
        return False
    sampled_by = observation.step - 1 - observation.batch.staleness_mean
    return sampled_by > state.rate_rose_at
