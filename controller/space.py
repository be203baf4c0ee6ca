"""The values that a rule may give the knobs now."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from controller.knobs import KNOBS, Knob, Knobs, clamp
from controller.model.search import Space
from controller.observation import Observation
from controller.policy import Policy


class Setback(NamedTuple):
    """A change of a knob that went wrong. For `guards.undo_rest_steps`, the knob goes no further than `last_good`."""

    step: int
    knob: Knob
    last_good: int
    direction: int
    """1 if higher values are barred, and -1 if lower ones are."""
    sure_gain: float = 0.0
    """What going back should gain."""
    message: str = ""


def bounded(policy: Policy, observation: Observation, free: Iterable[Knob]) -> Space:
    """The policy's bounds for the `free` knobs. The others keep their values."""
    now = observation.knobs
    fixed = {knob: (now.get(knob), now.get(knob)) for knob in KNOBS}
    return fixed | {knob: policy.bounds(knob, observation.limits) for knob in free}


def without(setbacks: Iterable[Setback], space: Space) -> Space:
    narrowed = dict(space)
    for setback in setbacks:
        low, high = narrowed[setback.knob]
        end = clamp(setback.last_good, low, high)
        narrowed[setback.knob] = (low, end) if setback.direction > 0 else (end, high)
    return narrowed


def clamped(knobs: Knobs, space: Space) -> Knobs:
    return Knobs(*(clamp(knobs.get(knob), *space[knob]) for knob in KNOBS))


def rate_limited(policy: Policy, observation: Observation, target: Knobs) -> Knobs:
    """The model is trusted only so far from where it was fitted, so the batch and the concurrency move in stages."""
    factor = policy.guards.max_change_factor
    near: dict[Knob, int] = {}
    for knob in ("batch_groups", "concurrency"):
        now = observation.knobs.get(knob)
        near[knob] = clamp(target.get(knob), math.floor(now / factor), math.ceil(now * factor))
    return observation.limits.made_workable(target.changed(near))
