"""Chooses how many slots a run keeps, when its policy aims at GPU-hours or caps the slots.

It looks for the smallest cluster that is fast enough, with the best knobs for each size. The slots that it gives back
stay the run's to ask for, and it takes them again when the workload or the deadline needs them.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from controller.decision import Change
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


class Mark(NamedTuple):
    step: int
    time_s: float
    share: float
    """How much of the run was done by then."""


@dataclass(frozen=True)
class Sizing:
    looked_at: int = 0
    """The last step at which the policy's objective set the size."""
    slots: int = 0
    marks: tuple[Mark, ...] = ()
    """The run's progress at the recent plans, since the size last changed."""


def enforced_size(policy: Policy, observation: Observation, sizing: Sizing) -> Change | None:
    """The change that the policy calls for at once, with no prediction."""
    if observation.spare_slots is None:
        return None
    now = observation.limits.slots
    _, most = _slot_bounds(policy, observation)
    may_ask_again = observation.step - sizing.looked_at > policy.planner.every_steps  # slots may be slow to come
    if now > most:
        knobs = policy.enforced(_scaled(observation, most), replace(observation.limits, slots=most))
    elif now < most and policy.objective.aim == "speed" and may_ask_again:
        knobs = observation.knobs
    else:
        return None
    knobs = knobs._replace(trainers=min(knobs.trainers, most))
    return Change(knobs, _reason(now, most), "the policy's objective requires it", slots=most)


def cheaper_size(
    policy: Policy, observation: Observation, estimates: Estimates, space: Space, sizing: Sizing
) -> tuple[Change | None, Sizing]:
    """Find the cheapest size that is fast enough. `space` has the planner's choices at the present size."""
    if policy.objective.aim == "speed" or observation.spare_slots is None:
        return None, sizing
    rules = policy.objective
    now = observation.limits.slots
    if sizing.slots != now:
        sizing = Sizing(slots=now)
    sizing = _marked(sizing, observation, policy.estimation.max_age_steps)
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
    catches_up = speed(now) < needed * (1 - SLACK) and speedup > 1 + SLACK
    gain = speedup - 1 if catches_up else 1 / cost - 1
    if wanted == now or not gain > 0:
        return None, sizing

    knobs = observation.knobs  # new slots sample until the planner moves them
    if wanted < now:
        layout, _ = tried[wanted]
        knobs = knobs._replace(trainers=layout.trainers, lending=layout.lending, concurrency=layout.concurrency)
    message = (
        f"{wanted} slots should have {speedup:.2f} times the speed of {now} for {cost:.2f} times the GPU-hours; {why}"
    )
    predicted = {"before": {"speed": 1.0, "gpu_hours": 1.0}, "after": {"speed": speedup, "gpu_hours": cost}}
    change = Change(knobs, _reason(now, wanted), message, sure_gain=gain, pause_s=estimates.costs.move_s, slots=wanted)
    return replace(change, figures={"predicted": predicted}), sizing


def _reason(now: int, wanted: int) -> str:
    return "more_slots" if wanted > now else "fewer_slots"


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


def _marked(sizing: Sizing, observation: Observation, max_age_steps: int) -> Sizing:
    time_s = observation.time_s
    if observation.remaining_s is None or not time_s > 0:
        return replace(sizing, marks=())
    recent = [mark for mark in sizing.marks if observation.step - mark.step <= max_age_steps]
    share = time_s / (time_s + observation.remaining_s)
    return replace(sizing, marks=(*recent, Mark(observation.step, time_s, share)))


def _needed_goodput(
    rules: Objective, observation: Observation, sizing: Sizing, now: float, with_all: float
) -> tuple[float, str]:
    """The goodput that the run must have, and the reason. `now` and `with_all` are the goodputs of those sizes."""
    if not (rules.deadline_hours and sizing.marks):
        return rules.min_speed * with_all, f"the policy asks for {rules.min_speed:.0%} of the speed of all the slots"
    first, last = sizing.marks[0], sizing.marks[-1]
    if not first.share < last.share:
        first = Mark(0, 0.0, 0.0)
    remaining_s = (1 - last.share) * (last.time_s - first.time_s) / (last.share - first.share)
    left_s = max(3600 * rules.deadline_hours - observation.time_s, 0.0)
    why = f"at this pace the rest takes {remaining_s / 3600:.2g} h, and {left_s / 3600:.2g} h are left"
    return now * remaining_s / max(DEADLINE_SHARE * left_s, 1e-9), why


def _scaled(observation: Observation, slots: int) -> Knobs:
    """The present knobs for this many slots, of which the trainer keeps its share."""
    trainers = round(observation.knobs.trainers * slots / observation.limits.slots)
    limits = replace(observation.limits, slots=slots)
    return limits.made_workable(observation.knobs._replace(trainers=trainers))
