"""Turns what one run measured into a policy's starting values, with no search."""

import math
from dataclasses import replace
from statistics import median_low
from typing import Any, NamedTuple

from controller.adaptation import adapted
from controller.knobs import KNOBS, Knob, Knobs
from controller.learned import HIGHEST_SCALE, LOWEST_SCALE, FittedCosts, Learned
from controller.model.search import settings_of
from controller.policy import Policy
from controller.signals.gain import LASTING
from trimtab.simulation.calibration.learning import noise_groups
from trimtab.simulation.planning.outlook import Stretch, seconds_at, stretches_of
from trimtab.simulation.planning.plan import best_fixed, least_stale
from trimtab.simulation.scenario import Scenario
from trimtab.tuning.past_run import PastRun
from trimtab.tuning.reward_curve import collapsed
from trimtab.tuning.space import is_pinned, rounded, rounded_down, start_within
from trimtab.tuning.warm_rate import Rate, for_batch, rate_of

REACH = 2.0
"""A fit isn't trusted beyond this factor from the values that the run really had."""
OPENING_SHARE = 0.25
MOVES_WORTH = 20
"""The knobs are planned for this first share of the run, or for the time of this many role moves if that is more."""
BUDGET_AFTER_COLLAPSE = 0.25
ROLLBACKS = 3
NOTABLE_SPEED = 1.02
NOTABLE_RATE = 1.3


class WarmStart(NamedTuple):
    policy: Policy
    """The base policy with the starting values and the facts that the run gave."""
    speed: float
    """How much faster the new knobs are predicted to be than the old, if neither were ever changed."""
    rate_factor: float
    """The new learning rate over the base policy's, for the same batch size."""
    highest_scale: float
    """The `start.rate_scale` beyond which the run says that it isn't safe to go."""
    sets_rate: bool
    knob_bounds: dict[Knob, tuple[int, int]]
    """The lowest and highest value of each knob whose start may be tuned."""

    @property
    def changes_rate(self) -> bool:
        return not 1 / NOTABLE_RATE < self.rate_factor < NOTABLE_RATE

    @property
    def notable(self) -> bool:
        return self.speed >= NOTABLE_SPEED or self.changes_rate


class Found(NamedTuple):
    value: Any
    source: str


def warm_start_of(run: PastRun, base: Policy, checked: bool = False) -> WarmStart:
    """Knobs that `base` doesn't let the controller set, and keys that its `[tune]` section pins, stay as they are.

    `checked` says that trials will try the learning rate, which may then be further from the run's.
    """
    limits = run.scenario.limits() if run.scenario else None
    base, _ = adapted(base, run.setting, limits)
    free = [knob for knob in run.movable if base.mode(knob) == "auto" and not is_pinned(base, f"start.{knob}")]
    if run.scenario:
        knobs, speed = _planned(run, run.scenario, base, free)
        origin = f"planned from the costs that {run.name} measured"
    else:
        knobs = run.knobs[-1]
        speed = 1.0
        origin = f"where {run.name} ended"
    found = {f"start.{knob}": Found(knobs.get(knob), origin) for knob in free}
    if "lending" in free:
        found["start.lending"] = Found(bool(knobs.lending), origin)

    noise = noise_groups(run.steps)
    old_batch = base.start.batch_groups or run.setting.batch_groups
    batch = knobs.batch_groups if "batch_groups" in free else base.batch_groups.value or old_batch
    old_scale = (base.start.rate_scale or 1.0) * for_batch(base, noise, old_batch, batch)
    rate = rate_of(run, base, noise, batch, checked)
    sets_rate = base.learning_rate.bounds != (1.0, 1.0) and not is_pinned(base, "start.rate_scale")
    if sets_rate:
        found |= _with_rate(run, base, rate)

    learned = _facts(run, base, found, noise, batch if sets_rate else old_batch)
    if sets_rate and run.learnt and not checked:
        highest_rate = rounded_down(rate.highest_scale * run.setting.learning_rate)
        learned = learned.model_copy(update={"highest_rate": highest_rate})
    policy = base.changed({key: each.value for key, each in found.items()}).model_copy(update={"learned": learned})
    policy = start_within(policy, base)
    factor = policy.get("start.rate_scale") / old_scale if sets_rate else 1.0
    bounds = {knob: base.bounds(knob, limits) for knob in free} if limits else {}
    return WarmStart(policy, speed, factor, rate.highest_scale, sets_rate, bounds)


def _with_rate(run: PastRun, base: Policy, rate: Rate) -> dict[str, Found]:
    found = {"start.rate_scale": Found(min(max(rounded_down(rate.scale), LOWEST_SCALE), HIGHEST_SCALE), rate.source)}
    if run.learnt and not base.collapse.max_rollbacks:
        found["collapse.max_rollbacks"] = Found(ROLLBACKS, "a tuned rate comes with a way back")
    if base.learning_rate.mode == "auto" and collapsed(run.steps):
        budget = rounded(BUDGET_AFTER_COLLAPSE * base.learning_rate.kl_budget)
        found["learning_rate.kl_budget"] = Found(budget, f"lowered, as {run.name} collapsed")
    return {key: each for key, each in found.items() if not is_pinned(base, key)}


def _facts(run: PastRun, base: Policy, found: dict[str, Found], noise: float | None, batch_groups: int) -> Learned:
    costs = FittedCosts.of(run.scenario.profile.costs(), _unmeasured(run.scenario)) if run.scenario else None
    facts: dict[str, Any] = {"noise_groups": noise and rounded(noise), "costs": costs}
    sources = (base.get("learned.sources") or {}) | {key: each.source for key, each in found.items()}
    sources |= {f"learned.{key}": f"fitted to {run.name}" for key, value in facts.items() if value}
    return Learned.model_validate(vars(run.setting) | facts | {"batch_groups": batch_groups, "sources": sources})


def _planned(run: PastRun, scenario: Scenario, base: Policy, free: list[Knob]) -> tuple[Knobs, float]:
    """The best knobs for the opening of the run, in the layout that it ended with, and their gain over the job's."""
    limits = scenario.limits()
    layout = _layout(run, scenario)
    began = base.starting_knobs(scenario.starting_knobs(), limits)
    space = {knob: (began.get(knob), began.get(knob)) for knob in KNOBS}
    for knob in free:
        bounds = base.bounds(knob, limits)
        if knob in layout:
            bounds = _narrowed(bounds, *layout[knob])
        had = [knobs.get(knob) for knobs in run.knobs]
        space[knob] = _narrowed(bounds, math.floor(min(had) / REACH), math.ceil(max(had) * REACH))
    stretches = _opening(scenario, run, base.planner.bias_per_lag)
    best = best_fixed(stretches, limits.slots, space)
    if "max_staleness" in free:
        best = least_stale(stretches, limits.slots, best)
    best = base.enforced(best, limits)
    old_s, new_s = seconds_at(stretches, limits.slots, settings_of(began, best))
    return best, float(old_s / new_s)


def _narrowed(bounds: tuple[int, int], floor: int, ceiling: int) -> tuple[int, int]:
    """The part of `bounds` from `floor` to `ceiling`. If there is none, it is the nearest end of `bounds`."""
    low, high = bounds
    return min(max(low, floor), high), max(min(high, ceiling), low)


def _layout(run: PastRun, scenario: Scenario) -> dict[Knob, tuple[int, int]]:
    ended = run.knobs[-1]
    slots = scenario.limits().slots
    trainers = (slots, slots) if ended.trainers >= slots else (1, slots - 1)
    return {"trainers": trainers, "lending": (ended.lending, ended.lending), "batch_groups": _batch_sizes(run)}


def _batch_sizes(run: PastRun) -> tuple[int, int]:
    """If the controller chose the batch by the measured gain, its usual choice while the model learnt is kept.

    A plan would go by the noise scale of the whole run. That grows as a task is solved, so its batch is too large.
    """
    climb = run.climb(run.steps)
    if climb and run.measured_gain:
        sizes = [step.batch_groups for step in run.steps if step.step <= climb[-1].step]
        if len(set(sizes)) > 1:
            return median_low(sizes), median_low(sizes)
    return 2, 2**20


def _opening(scenario: Scenario, run: PastRun, bias_per_lag: float) -> list[Stretch]:
    """The stretches to plan for. The rate has no bounds in them, as it is learned too."""
    left = scenario.target_progress * max(OPENING_SHARE, MOVES_WORTH * scenario.profile.move_s / run.steps[-1].time_s)
    headroom = LASTING if run.measured_gain else 1.0  # the least that the next run's controller will assume
    opening = []
    for stretch in stretches_of(scenario):
        if left > 0:
            learning = replace(
                stretch.truth.learning, rate_scale_bounds=(0.0, math.inf), bias_per_lag=bias_per_lag, headroom=headroom
            )
            truth = replace(stretch.truth, learning=learning)
            opening.append(stretch._replace(progress=min(left, stretch.progress), truth=truth))
        left -= stretch.progress
    return opening


def _unmeasured(scenario: Scenario) -> set[str]:
    sources = scenario.profile.sources
    return {ours for ours, key in (("move_s", "move_s"), ("lend_s", "wake_s")) if sources.get(key) == "assumed"}
