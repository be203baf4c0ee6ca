"""Chooses how many slots a run keeps, when its policy aims at GPU-hours or caps the slots.

It looks for the smallest cluster that is fast enough, with the best knobs for each size. The slots that it gives back
stay the run's to ask for, and it takes them again when the workload or the deadline needs them.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from controller.guards import NEVER
from controller.knobs import Knobs, direction
from controller.model.search import Space, search, settings_of
from controller.observation import Observation
from controller.planner import goodput
from controller.policy import Objective, Policy
from controller.signals.estimates import Estimates

SLACK = 0.03
"""A size is chosen to be this much faster than it must be, and is kept until it is this much slower."""
DEADLINE_SHARE = 0.9
"""The rest of the run is planned to take this share of the time that is left."""
PACE_CHECKS = 4
"""The run's pace is measured over up to this many checks of the size."""


class Resize(NamedTuple):
    slots: int
    knobs: Knobs
    message: str


class Mark(NamedTuple):
    time_s: float
    share: float
    """How much of the run was done by then."""


@dataclass(frozen=True)
class Sizing:
    looked_at: int = NEVER
    """The step of the last check of the size."""
    slots: int = 0
    direction: int = 0
    """Whether the last check wanted more slots (1) or fewer (-1). A change needs two checks in a row."""
    marks: tuple[Mark, ...] = ()
    """The run's progress at the last checks, since the size last changed."""


def enforced_size(policy: Policy, observation: Observation, sizing: Sizing) -> Resize | None:
    """The change that the policy calls for at once, with no prediction."""
    if observation.spare_slots is None:
        return None
    now = observation.limits.slots
    _, most = _slot_bounds(policy, observation)
    may_ask_again = _interval_has_passed(policy, observation, sizing)  # a cluster may be slow to give slots
    if now > most:
        knobs = policy.enforced(_scaled(observation, most), replace(observation.limits, slots=most))
    elif now < most and policy.objective.aim == "speed" and may_ask_again:
        knobs = observation.knobs
    else:
        return None
    knobs = knobs._replace(trainers=min(knobs.trainers, most))
    return Resize(most, knobs, "the policy's objective requires it")


def check_is_due(policy: Policy, observation: Observation, sizing: Sizing) -> bool:
    if policy.objective.aim == "speed" or observation.spare_slots is None:
        return False
    return _interval_has_passed(policy, observation, sizing)


def check_size(
    policy: Policy, observation: Observation, estimates: Estimates, space: Space, sizing: Sizing
) -> tuple[Resize | None, Sizing]:
    """Find the cheapest size that is fast enough. `space` has the planner's choices at the present size."""
    rules = policy.objective
    now = observation.limits.slots
    if sizing.slots != now:
        sizing = Sizing(slots=now)
    sizing = _marked(sizing, observation)
    tried: dict[int, tuple[Knobs, float]] = {}

    def speed(slots: int) -> float:
        if slots not in tried:
            tried[slots] = _best_layout(policy, observation, estimates, space, slots)
        return tried[slots][1]

    fewest, most = _slot_bounds(policy, observation)
    needed, why = _needed_goodput(rules, observation, sizing, speed(now), speed(most))

    def is_fast_enough(slots: int) -> bool:
        return speed(slots) >= needed * (1 + SLACK)

    speed(bisect_left(range(most), True, lo=fewest, key=is_fast_enough))  # fills `tried` with the candidates
    candidates = [slots for slots in tried if is_fast_enough(slots)] or [max(tried, key=speed)]
    wanted = min(candidates, key=lambda slots: slots / max(speed(slots), 1e-30))
    speedup = speed(wanted) / max(speed(now), 1e-30)
    cost = wanted / now / max(speedup, 1e-30)
    saves = cost <= 1 - rules.min_saving
    catches_up = speed(now) < needed * (1 - SLACK) and speedup > 1 + SLACK
    ends_soon = (observation.remaining_s or math.inf) < rules.every_steps * observation.interval_s
    if ends_soon or not (saves or catches_up):
        wanted = now
    change = direction(now, wanted)
    if not change or change != sizing.direction:
        return None, replace(sizing, direction=change)

    knobs = observation.knobs  # new slots sample until the planner moves them
    if wanted < now:
        layout, _ = tried[wanted]
        knobs = knobs._replace(trainers=layout.trainers, lending=layout.lending, concurrency=layout.concurrency)
    message = f"{wanted} slots should have {speedup:.2f} times the speed for {cost:.2f} times the GPU-hours; {why}"
    return Resize(wanted, knobs, message), replace(sizing, direction=0)


def _interval_has_passed(policy: Policy, observation: Observation, sizing: Sizing) -> bool:
    return observation.step - sizing.looked_at >= policy.objective.every_steps


def _slot_bounds(policy: Policy, observation: Observation) -> tuple[int, int]:
    """The fewest and the most slots. There is always room for the trainers that the policy asks for, and a sampler."""
    available = observation.limits.slots + (observation.spare_slots or 0)
    if policy.mode("trainers") == "auto" or policy.lending.use == "always":
        trainers, _ = policy.bounds("trainers", observation.limits)
    else:
        trainers = observation.knobs.trainers
    may_lend = policy.mode("lending") == "auto" or observation.knobs.lending
    samplers = 0 if may_lend else 1
    fewest = min(trainers + samplers, available)
    most = min(available, policy.objective.max_slots or available)
    return fewest, max(most, fewest)


def _best_layout(
    policy: Policy, observation: Observation, estimates: Estimates, space: Space, slots: int
) -> tuple[Knobs, float]:
    """The best knobs for this many slots, and their goodput."""
    if policy.mode("trainers") == "auto":
        low, high = policy.bounds("trainers", replace(observation.limits, slots=slots))
    elif policy.lending.use == "always":
        low = high = slots
    else:
        low = high = min(observation.knobs.trainers, slots)
    objective = partial(goodput, estimates, slots)
    knobs = search(objective, {**space, "trainers": (low, high)}, _scaled(observation, slots))
    return knobs, float(objective(settings_of(knobs))[0])


def _marked(sizing: Sizing, observation: Observation) -> Sizing:
    time_s = observation.time_s
    marks: tuple[Mark, ...] = ()
    if observation.remaining_s is not None and time_s > 0:
        marks = (*sizing.marks, Mark(time_s, share=time_s / (time_s + observation.remaining_s)))
    return replace(sizing, looked_at=observation.step, marks=marks[-PACE_CHECKS - 1 :])


def _needed_goodput(
    rules: Objective, observation: Observation, sizing: Sizing, now: float, with_all: float
) -> tuple[float, str]:
    """The goodput that the run must have, and the reason. `now` and `with_all` are the goodputs of those sizes."""
    if not (rules.deadline_hours and sizing.marks):
        return rules.min_speed * with_all, f"the policy asks for {rules.min_speed:.0%} of the speed of all the slots"
    first, last = sizing.marks[0], sizing.marks[-1]
    if not first.share < last.share:
        first = Mark(0.0, 0.0)
    remaining_s = (1 - last.share) * (last.time_s - first.time_s) / (last.share - first.share)
    left_s = max(3600 * rules.deadline_hours - observation.time_s, 0.0)
    why = f"at this pace the rest takes {remaining_s / 3600:.2g} h, and {left_s / 3600:.2g} h are left"
    return now * remaining_s / max(DEADLINE_SHARE * left_s, 1e-9), why


def _scaled(observation: Observation, slots: int) -> Knobs:
    """The present knobs for this many slots, of which the trainer keeps its share."""
    trainers = round(observation.knobs.trainers * slots / observation.limits.slots)
    limits = replace(observation.limits, slots=slots)
    return limits.made_workable(observation.knobs._replace(trainers=trainers))
