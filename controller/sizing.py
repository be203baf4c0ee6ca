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
from controller.knobs import Knobs
from controller.model.search import Space, search, settings_of
from controller.observation import Observation
from controller.planner import goodput
from controller.policy import Objective, Policy
from controller.signals.estimates import Estimates

SLACK = 0.03
"""A size is chosen to be this much faster than it must be, and is kept until it is this much slower."""
DEADLINE_SHARE = 0.9
"""The rest of the run is planned to take this share of the time that is left."""
PACE_LOOKS = 4
"""The run's pace is measured over up to this many looks."""


class Resize(NamedTuple):
    slots: int
    knobs: Knobs
    message: str


class Mark(NamedTuple):
    time_s: float
    share: float


@dataclass(frozen=True)
class Sizing:
    looked_at: int = NEVER
    slots: int = 0
    direction: int = 0
    """Whether the last look wanted more slots or fewer. A change needs two looks in a row."""
    marks: tuple[Mark, ...] = ()
    """How much of the run was done at the last looks, since the size last changed."""


def bounds(policy: Policy, observation: Observation) -> tuple[int, int]:
    """The fewest and the most slots. There is always room for the trainers that the policy asks for, and a sampler."""
    limits, pinned = observation.limits, policy.mode("trainers") != "auto" and policy.lending.use != "always"
    available = limits.slots + (observation.spare_slots or 0)
    trainers = observation.knobs.trainers if pinned else policy.bounds("trainers", limits)[0]
    may_lend = policy.mode("lending") == "auto" or observation.knobs.lending
    fewest = min(trainers + (not may_lend), available)
    return fewest, max(min(available, policy.objective.max_slots or available), fewest)


def enforced_size(policy: Policy, observation: Observation) -> Resize | None:
    """The change that the policy calls for at once, with no prediction."""
    if observation.spare_slots is None:
        return None
    (_, most), now = bounds(policy, observation), observation.limits.slots
    if now > most or (now < most and policy.objective.aim == "speed"):
        knobs = (
            policy.enforced(_scaled(observation, most), replace(observation.limits, slots=most))
            if now > most
            else observation.knobs
        )
        knobs = knobs._replace(trainers=min(knobs.trainers, most))
        return Resize(most, knobs, "the policy's objective requires it")
    return None


def is_due(policy: Policy, observation: Observation, sizing: Sizing) -> bool:
    rules = policy.objective
    return (
        rules.aim != "speed"
        and observation.spare_slots is not None
        and observation.step - sizing.looked_at >= rules.every_steps
    )


def look(
    policy: Policy, observation: Observation, estimates: Estimates, space: Space, sizing: Sizing
) -> tuple[Resize | None, Sizing]:
    """`space` has the values that the planner may choose from at the present size."""
    rules, now = policy.objective, observation.limits.slots
    sizing = _marked(sizing if sizing.slots == now else Sizing(slots=now), observation)
    best: dict[int, tuple[Knobs, float]] = {}

    def speed(slots: int) -> float:
        if slots not in best:
            low, high = policy.bounds("trainers", replace(observation.limits, slots=slots))
            fixed = (min(observation.knobs.trainers, slots),) * 2 if policy.lending.use != "always" else (slots, slots)
            own: Space = {**space, "trainers": (low, high) if policy.mode("trainers") == "auto" else fixed}
            knobs = search(objective := partial(goodput, estimates, slots), own, _scaled(observation, slots))
            best[slots] = knobs, float(objective(settings_of(knobs))[0])
        return best[slots][1]

    fewest, most = bounds(policy, observation)
    needed, why = _needed(rules, observation, sizing, speed(now), speed(most))
    speed(bisect_left(range(most), True, lo=fewest, key=lambda slots: speed(slots) >= needed * (1 + SLACK)))
    enough = [slots for slots in best if speed(slots) >= needed * (1 + SLACK)] or [max(best, key=speed)]
    wanted = min(enough, key=lambda slots: slots / max(speed(slots), 1e-30))
    pace = speed(wanted) / max(speed(now), 1e-30)
    cost = wanted / now / max(pace, 1e-30)
    pays = cost <= 1 - rules.min_saving or (speed(now) < needed * (1 - SLACK) and pace > 1 + SLACK)
    ends_soon = (observation.remaining_s or math.inf) < rules.every_steps * observation.interval_s
    direction = (wanted > now) - (wanted < now) if pays and not ends_soon else 0
    if not direction or direction != sizing.direction:
        return None, replace(sizing, direction=direction)
    layout = best[wanted][0] if wanted < now else observation.knobs  # new slots sample until the planner moves them
    knobs = observation.knobs._replace(trainers=layout.trainers, lending=layout.lending, concurrency=layout.concurrency)
    message = f"{wanted} slots should have {pace:.2f} times the speed for {cost:.2f} times the GPU-hours; {why}"
    return Resize(wanted, knobs, message), replace(sizing, direction=0)


def _marked(sizing: Sizing, observation: Observation) -> Sizing:
    known = observation.remaining_s is not None and observation.time_s > 0
    marks = (
        (
            *sizing.marks,
            Mark(observation.time_s, observation.time_s / (observation.time_s + (observation.remaining_s or 0))),
        )
        if known
        else ()
    )
    return replace(sizing, looked_at=observation.step, marks=marks[-PACE_LOOKS - 1 :])


def _needed(
    rules: Objective, observation: Observation, sizing: Sizing, now: float, with_all: float
) -> tuple[float, str]:
    """The goodput that the run must have, and the reason."""
    if not (rules.deadline_hours and sizing.marks):
        return rules.min_speed * with_all, f"the policy asks for {rules.min_speed:.0%} of the speed of all the slots"
    first, last = sizing.marks[0], sizing.marks[-1]
    first = first if first.share < last.share else Mark(0.0, 0.0)
    remaining_s = (1 - last.share) * (last.time_s - first.time_s) / (last.share - first.share)
    left_s = max(3600 * rules.deadline_hours - observation.time_s, 0.0)
    why = f"at this pace the rest takes {remaining_s / 3600:.2g} h, and {left_s / 3600:.2g} h are left"
    return now * remaining_s / max(DEADLINE_SHARE * left_s, 1e-9), why


def _scaled(observation: Observation, slots: int) -> Knobs:
    trainers = round(observation.knobs.trainers * slots / observation.limits.slots)
    return replace(observation.limits, slots=slots).made_workable(observation.knobs._replace(trainers=trainers))
