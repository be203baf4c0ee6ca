"""Chooses all the knobs together, to maximise goodput: learning progress per second."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from controller.knobs import KNOBS, Knob, Knobs
from controller.model.fitting import Array
from controller.model.pipeline import Settings, predict
from controller.model.search import Space, search, settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.estimates import Estimates


@dataclass(frozen=True)
class Plan:
    """The best knobs without a role move (`staying`) and with any split (`moving`), and the relative gain of each."""

    staying: Knobs
    staying_gain: float
    moving: Knobs
    moving_gain: float


def goodput(estimates: Estimates, slots: int, settings: Settings) -> Array:
    prediction = predict(estimates.costs, estimates.work, slots, settings)
    progress = estimates.learning.progress(settings.batch_groups, prediction.lag)
    workable = (settings.trainers < slots) | (settings.lending > 0)
    return np.where(workable, progress / prediction.step_s, 0.0)


def plan(policy: Policy, seen: Observation, estimates: Estimates, space: Space, start: Knobs | None) -> Plan:
    """Find the knobs with the highest goodput. The search for a split is near `start`, or global if that is None."""
    now, slots = seen.knobs, seen.limits.slots

    def objective(settings: Settings) -> Array:
        return goodput(estimates, slots, settings)

    staying = search(objective, {**space, "trainers": (now.trainers, now.trainers)}, now)
    moving = staying if space["trainers"][0] == space["trainers"][1] else search(objective, space, start)

    # Take the lowest staleness limit that is nearly the best. Bias isn't measured, so the best is often the ceiling.
    limits = range(space["max_staleness"][0], space["max_staleness"][1] + 1)
    options = [best._replace(max_staleness=limit) for best in (staying, moving) for limit in limits]
    today, *scores = objective(settings_of(now, *options)).tolist()
    chosen = []
    for first in (0, len(limits)):
        own = scores[first : first + len(limits)]
        enough = max(own) * (1 - policy.planner.staleness_tolerance)
        index = next((index for index, score in enumerate(own) if score >= enough), 0)
        chosen.append((options[first + index], own[index] / today - 1))
    return Plan(*chosen[0], *chosen[1])


def free_space(policy: Policy, seen: Observation, fixed: Collection[Knob], modes: Collection[str]) -> Space:
    """The range of each knob. A knob keeps its current value if it is in `fixed`, or its mode is not in `modes`."""
    return {
        knob: policy.bounds(knob, seen.limits)
        if policy.mode(knob) in modes and knob not in fixed
        else (seen.knobs.get(knob),) * 2
        for knob in KNOBS
    }
