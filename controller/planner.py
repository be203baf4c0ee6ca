"""Chooses all the knobs together, to maximise goodput: learning progress per second."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from controller.knobs import KNOBS, Knob, Knobs
from controller.model.fitting import Array
from controller.model.goodput import Learning
from controller.model.pipeline import Settings
from controller.model.search import Objective, Space, search, settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.estimates import Estimates

TRIFLE = 0.003
SURE_SHARE = 1 / 3


@dataclass(frozen=True)
class Plan:
    """The best knobs without a role move (`staying`) and with any split (`moving`), and the relative gain of each."""

    staying: Knobs
    staying_gain: float
    moving: Knobs
    moving_gain: float
    gain_of_the_move: float = 0.0
    """What `moving` gains beyond what the other knobs can give."""

    def within(self, space: Space) -> bool:
        return all(
            low <= each.get(knob) <= high for each in (self.staying, self.moving) for knob, (low, high) in space.items()
        )


def goodput(estimates: Estimates, slots: int, settings: Settings) -> Array:
    return _goodputs(estimates, [estimates.learning], slots, settings)[0]


def _goodputs(estimates: Estimates, learnings: list[Learning], slots: int, settings: Settings) -> Array:
    """The goodput of each of the settings, in a row for each learning model."""
    prediction = estimates.predict(slots, settings)
    progress = np.array([learning.progress(settings.batch_groups, prediction.lag) for learning in learnings])
    workable = (settings.trainers < slots) | (settings.lending > 0)
    return np.where(workable, progress / prediction.step_s, 0.0)


def _credited(ratios: Array) -> Array:
    """Combine goodputs relative to today's, from rows for the likely noise scale and the ends of its interval.

    The result is the likely ratio, but a gain counts only so far as a share of it holds at both ends.
    """
    credited: Array = np.minimum(ratios[0], 1 + (ratios.min(axis=0) - 1) / SURE_SHARE)
    return np.maximum(credited, 1e-3 * ratios[0])  # so that the search can still climb among poor settings


def _objective(estimates: Estimates, observation: Observation) -> Objective:
    slots, learnings = observation.limits.slots, estimates.learnings
    today = _goodputs(estimates, learnings, slots, settings_of(observation.knobs))
    return lambda settings: _credited(_goodputs(estimates, learnings, slots, settings) / today)


def _sure_ratios(estimates: Estimates, observation: Observation, *options: Knobs) -> Array:
    """The objective, with a column for each option, and a row for each end of the costs' intervals."""
    ends = [replace(estimates, costs=costs) for costs in estimates.cost_extremes] or [estimates]
    return np.array([_objective(end, observation)(settings_of(*options)) for end in ends])


def sure_gain(estimates: Estimates, observation: Observation, target: Knobs) -> float:
    """What these knobs should gain. It is positive only if they gain throughout the intervals of the estimates."""
    return float(_sure_ratios(estimates, observation, target).min()) - 1


def plan(policy: Policy, observation: Observation, estimates: Estimates, space: Space, start: Knobs | None) -> Plan:
    """Find the knobs whose gain is highest, among those whose gain holds across the noise scale's interval.

    So a clear reading moves the batch all the way, and a vague one hardly at all. The search for a split is near
    `start`, or global if that is None.
    """
    now, objective = observation.knobs, _objective(estimates, observation)
    here = {**space, "trainers": (now.trainers, now.trainers)}
    best_in = partial(search, objective, batch_multiple=observation.limits.batch_multiple)
    moving = best_in(here, now) if space["trainers"] == here["trainers"] else best_in(space, start)
    if moving.trainers != now.trainers:  # until the move is made, don't take the concurrency away from what it needs
        low, high = space["concurrency"]
        here["concurrency"] = max(low, min(now.concurrency, moving.concurrency)), high
    staying = moving if space["trainers"] == here["trainers"] else best_in(here, now)
    staying, moving = (_without_trifles(objective, now, best) for best in (staying, moving))

    # Take the lowest staleness limit that is nearly the best. Not all the harm of lag can be measured.
    limits = range(space["max_staleness"][0], space["max_staleness"][1] + 1)
    options = [best._replace(max_staleness=limit) for best in (staying, moving) for limit in limits]
    scores = objective(settings_of(*options)).tolist()
    chosen = []
    for first in (0, len(limits)):
        own = scores[first : first + len(limits)]
        enough = max(own) * (1 - policy.planner.staleness_tolerance)
        index = next((index for index, score in enumerate(own) if score >= enough), 0)
        chosen.append(options[first + index])
    stay, move = _sure_ratios(estimates, observation, *chosen).T
    beyond = float((move / np.maximum(stay, 1)).min()) - 1
    return Plan(chosen[0], float(stay.min()) - 1, chosen[1], float(move.min()) - 1, beyond)


def _without_trifles(objective: Objective, now: Knobs, best: Knobs) -> Knobs:
    """Leave the batch size and the concurrency as they are if changing them adds next to nothing."""
    keep_batch = best._replace(batch_groups=now.batch_groups)
    options = [keep_batch._replace(concurrency=now.concurrency), keep_batch, best._replace(concurrency=now.concurrency)]
    top, *scores = objective(settings_of(best, *options)).tolist()
    return next((option for option, score in zip(options, scores, strict=True) if score >= top * (1 - TRIFLE)), best)


def free_space(policy: Policy, observation: Observation, fixed: Collection[Knob], modes: Collection[str]) -> Space:
    """The range of each knob. A knob keeps its current value if it is in `fixed`, or its mode is not in `modes`."""
    return {
        knob: policy.bounds(knob, observation.limits)
        if policy.mode(knob) in modes and knob not in fixed
        else (observation.knobs.get(knob),) * 2
        for knob in KNOBS
    }
