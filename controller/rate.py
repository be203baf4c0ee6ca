"""Sets the learning rate, as a multiple of the job's.

Each mode has a prior, and the measured gain corrects it. `signals/gain.py` gives an interval for the best rate, and a
prior outside that interval moves to its nearer end. So a run whose gain is too faint to measure keeps the prior.

- In `job` mode the prior is the job's rate, scaled for the batch size. The gain may take it back to the job's own
  rate, or on to what the batch would call for if it were all noise. A rise beyond the job's rate needs a measured
  noise scale, or the gain's support.
- In `auto` mode the prior is the job's rate, moved into a range of KL a step. The range starts at the KL of an ordinary
  step, and ends at the part of the KL budget that is surely signal. The gain may not go beyond that, as it can't see
  harm that comes late. The run starts far below the job's rate, and goes to it if its first steps show no drift. Any
  other rise needs a reading from this very step, or up to the job's rate a bound. Beyond the job's rate it is a
  doubling at most, after the last has been seen to be healthy.

The rate rises only in a step in which the reward moved the weights, and never under an alarm.

Adam takes a whole step however few groups have a gradient, so a high rate goes on harming a model whose task is solved.
What a prior adds to the job's rate therefore shrinks with the share of groups that have one.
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

STEPS_FOR_A_READING = 4
"""After so many steps that had a gradient but showed no drift, the opening at a low rate ends."""
MAX_ERROR_FACTOR = 4.0
"""A step's KL that is known only to within this factor supports no rise."""
DOUBLING = 2.0
AFTER_COLLAPSE = 1 / 3
"""After a collapse is undone, the rate stays below this share of the highest that led up to it."""


class Aim(NamedTuple):
    scale: float
    why: str
    by_gain: bool = False
    """Whether the measured gain decided it."""


def set_rate(
    policy: Policy, observation: Observation, batch_groups: int, state: State
) -> tuple[RateChange | None, State]:
    """Take the rate one step toward its target, for the next batch size. Return the change if the target is new."""
    rules = policy.learning_rate
    now = state.learning_rate_scale
    target = state.aimed_rate_scale
    if state.pinned_rate_scale:
        return _pinned(policy, state)
    may_rise = observation.taught and not state.signals.health.alarm
    most = now * rules.ramp_factor if may_rise else now

    if rules.mode == "auto":
        target = now  # each rise needs its own evidence, so none is carried over to later steps
        aim = _auto_aim(policy, observation, batch_groups, state)
        wanted = min(aim.scale, most)
    else:
        aim = _job_aim(observation, batch_groups, state)
        wanted = min(aim.scale, state.highest_supported_scale(policy) if may_rise else target)
        if state.rate_mode == "auto":  # the policy was edited, and the job's own rate needs no ramp
            most = wanted = min(wanted, state.base_rate_scale)

    low, high = state.rate_bounds(policy)
    if low > 1:  # a warm start's bound, which gave way as gradients grew rare, must not force the rate back up
        low = min(low, max(now, 1.0))
    wanted = clamp(wanted, low, high)
    is_far = abs(math.log(wanted / target)) >= math.log1p(rules.tolerance)
    is_back_at_the_jobs = wanted == state.base_rate_scale and wanted > target
    change = None
    if is_far or is_back_at_the_jobs or not low <= target <= high:
        change = _explained(target, aim._replace(scale=wanted), observation, state)
        target = wanted

    scale = max(min(target, most), low)
    rose_at = observation.step if scale > now else state.rate_rose_at
    state = replace(state, learning_rate_scale=scale, rate_target=target, rate_mode=rules.mode, rate_rose_at=rose_at)
    return change, state


def _pinned(policy: Policy, state: State) -> tuple[RateChange | None, State]:
    """The user's own rate needs no evidence and no ramp, but the job's ceiling and a rollback's cap still hold."""
    before = state.learning_rate_scale
    scale = state.rate_bounds(policy)[1]
    why = "the policy's learning_rate.value sets this"
    if scale != state.pinned_rate_scale:
        why += ", as far as train.max_learning_rate and any rollback allow"
    change = None if scale == before else RateChange(before, scale, why)
    return change, replace(state, learning_rate_scale=scale, rate_target=scale)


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
    """The KL by which one step may move the model. It is never less than that of an ordinary step.

    The budget is a share of the entropy, because a model that has become sure of itself shows little KL for even a
    harmful step. It is the lowest entropy so far that counts, because a rising one is a sign of harm. The budget also
    shrinks with the share of the gradient that is signal, as the rest of a step only does harm.
    """
    rules = policy.learning_rate
    share = signal_share(float(batch_groups), noise_groups) if noise_groups else 0.0
    return lowest_entropy * clamp(share * rules.kl_budget, rules.ordinary_kl, rules.kl_budget)


def _job_aim(observation: Observation, batch_groups: int, state: State) -> Aim:
    why = f"the job's rate is for {state.start_batch_groups} groups and the batch is {batch_groups}"
    if noise := state.signals.learning.noise():
        why += f"; {noise_in_words(noise)}"
    prior = Aim(state.rate_scale_for(batch_groups), why)
    aim = _corrected(prior, observation, state)
    furthest = state.base_rate_scale * math.sqrt(batch_groups / state.start_batch_groups)
    ends = prior.scale, furthest, state.base_rate_scale
    aim = aim._replace(scale=clamp(aim.scale, min(prior.scale, state.base_rate_scale), max(ends)))
    return _decayed(prior if aim.scale == prior.scale else aim, state.base_rate_scale, state)


def _auto_aim(policy: Policy, observation: Observation, batch_groups: int, state: State) -> Aim:
    signals = state.signals
    now = state.learning_rate_scale
    drift = signals.drift
    if not drift.step_kl or not signals.health.lowest_entropy:
        is_opening = sum(map(bool, drift.rate_scales)) < STEPS_FOR_A_READING and now < state.base_rate_scale
        return Aim(now if is_opening else state.base_rate_scale, "no drift can be measured, so the job's rate is used")

    likely = _aim_at(drift.step_kl, policy, observation, batch_groups, state)
    if likely.scale <= now:
        return likely
    if drift.log_step_kl.step != observation.step or drift.error_factor > MAX_ERROR_FACTOR:
        return likely._replace(scale=now)
    cautious = _aim_at(drift.step_kl * drift.error_factor, policy, observation, batch_groups, state)
    return cautious._replace(scale=max(now, min(cautious.scale, _reach(observation, state))))


def _aim_at(step_kl: float, policy: Policy, observation: Observation, batch_groups: int, state: State) -> Aim:
    """The aim of `auto` if a step at the job's rate has this KL."""
    rules = policy.learning_rate
    entropy = state.signals.health.lowest_entropy or 0.0
    ordinary_kl = rules.ordinary_kl * entropy
    noise = state.signals.learning.noise()
    budget = kl_budget(policy, entropy, batch_groups, noise.high if noise else None)
    why = f"an ordinary one has {ordinary_kl:.2g}, and the budget is {budget:.2g}"
    prior = Aim(clamp(state.base_rate_scale, math.sqrt(ordinary_kl / step_kl), math.sqrt(budget / step_kl)), why)
    aim = _corrected(_decayed(prior, prior.scale, state), observation, state)
    return aim._replace(scale=min(aim.scale, math.sqrt(budget / step_kl)))


def _corrected(prior: Aim, observation: Observation, state: State) -> Aim:
    """Move a prior into the interval of the best rate.

    A fall needs a reading from this step. It is by half at most, and never to where rounding would hide the next one.
    """
    best = state.signals.best_rate
    travel = state.signals.drift.travel
    now = state.learning_rate_scale
    lowest = clamp(travel.lowest_visible_share, 1 / DOUBLING, 1.0) * now if travel else now
    highest = best.high / observation.schedule_scale if observation.schedule_scale else math.inf
    scale = clamp(prior.scale, best.low, max(highest, lowest))
    return Aim(scale, prior.why, by_gain=scale != prior.scale)


def _decayed(aim: Aim, raised_by: float, state: State) -> Aim:
    """Lower an aim that is `raised_by` times the job's, as fewer groups have a gradient, but not below the job's."""
    health = state.signals.health
    if raised_by <= 1 or health.gradient_left == 1:
        return aim
    scale = aim.scale * max(health.gradient_left, 1 / raised_by)
    return Aim(scale, f"{aim.why}; only {health.taught_share.mean:.0%} of the groups still have a gradient")


def _reach(observation: Observation, state: State) -> float:
    """How far `auto` may raise the rate in this step.

    A rise has been seen to be healthy once its weights have been sampled and scored, or have shown a sure gain on stale
    samples. Until then the rate goes only as far as the gain supports.
    """
    now = state.learning_rate_scale
    if now < state.base_rate_scale:
        return state.base_rate_scale
    signals = state.signals
    has_entropy = signals.health.entropy.step == observation.step
    if signals.drift.warming_up or signals.drift.is_bound or not has_entropy or not signals.health.may_raise_rate:
        return now
    scored_at = signals.health.reward.step if signals.health.reward.samples else observation.step
    sampled_by = scored_at - 1 - observation.batch.staleness_mean
    still_gains = signals.best_rate.low > 0 and observation.step - 1 > state.rate_rose_at
    if sampled_by > state.rate_rose_at or still_gains:
        return DOUBLING * now
    return clamp(signals.best_rate.low, now, DOUBLING * now)


def _explained(before: float, aim: Aim, observation: Observation, state: State) -> RateChange:
    """A change, with the comparison that decided it. If the gain prefers the old rate, a prior or a bound decided."""
    signals = state.signals
    if aim.by_gain:
        old, new = (signals.gain_curve.gain_at(scale * observation.schedule_scale) for scale in (before, aim.scale))
        if new > old:
            message = (
                f"by the measured gain, a step earns {old:.2g} at the old rate and should earn {new:.2g} at the new"
            )
            return RateChange(before, aim.scale, message, new / old - 1 if old > 0 else None)
    step_kl = signals.drift.step_kl
    if step_kl and state.rate_mode == "auto" and signals.health.lowest_entropy:
        old, new = (step_kl * scale**2 for scale in (before, aim.scale))
        message = f"a step moves the model by a KL of {old:.2g} at the old rate and {new:.2g} at the new; {aim.why}"
        return RateChange(before, aim.scale, message)
    return RateChange(before, aim.scale, aim.why)
