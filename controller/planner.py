"""Chooses all the knobs together, to maximise goodput: learning progress per second."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from controller.knobs import Knobs
from controller.model.fitting import Array
from controller.model.pipeline import Settings
from controller.model.search import Objective, Space, search, settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.estimates import Estimates

NEGLIGIBLE_GAIN = 0.003
"""The batch size and the concurrency stay as they are if changing them adds less than this share."""
WORST_CASE_SHARE = 1 / 3
"""This share of a predicted gain must hold at the worse end of the noise scale's interval."""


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
        options = self.staying, self.moving
        return all(low <= knobs.get(knob) <= high for knobs in options for knob, (low, high) in space.items())


def goodput(estimates: Estimates, slots: int, settings: Settings) -> Array:
    return _goodput_at(estimates, estimates.learning.noise_groups, slots, settings)


def _goodput_at(estimates: Estimates, noise_groups: Array | float, slots: int, settings: Settings) -> Array:
    """The goodput of each of the settings. A column of noise scales gives a row for each."""
    prediction = estimates.predict(slots, settings)
    progress = estimates.learning.progress_at(noise_groups, settings.batch_groups, prediction.lag)
    workable = (settings.trainers < slots) | (settings.lending > 0)
    return np.where(workable, progress / prediction.step_s, 0.0)


def _credited(ratios: Array) -> Array:
    """Combine goodputs relative to today's, from rows for the likely noise scale and the ends of its interval.

    The result is the likely ratio, but a gain counts only so far as a share of it holds at both ends.
    """
    likely = ratios[0]
    worst_gain = ratios.min(axis=0) - 1
    credited: Array = np.minimum(likely, 1 + worst_gain / WORST_CASE_SHARE)
    return np.maximum(credited, 1e-3 * likely)  # so that the search can still climb among poor settings


def _objective(estimates: Estimates, observation: Observation) -> Objective:
    goodputs = partial(_goodput_at, estimates, estimates.noise_scales, observation.limits.slots)
    today = goodputs(settings_of(observation.knobs))
    return lambda settings: _credited(goodputs(settings) / today)


class Objectives:
    """Goodput relative to today's, at the likely costs and at each end of their intervals. A step's plans share it."""

    def __init__(self, estimates: Estimates, observation: Observation) -> None:
        self.likely = _objective(estimates, observation)
        ends = [_objective(replace(estimates, costs=costs), observation) for costs in estimates.cost_extremes]
        self._ends = ends or [self.likely]

    def at_cost_extremes(self, *options: Knobs) -> Array:
        """A column for each option, and a row for each end of the costs' intervals."""
        return np.array([end(settings_of(*options)) for end in self._ends])


def cautious_gain(estimates: Estimates, observation: Observation, target: Knobs) -> float:
    """What these knobs should gain. It is positive only if they gain throughout the intervals of the estimates."""
    return float(Objectives(estimates, observation).at_cost_extremes(target).min()) - 1


def plan(policy: Policy, observation: Observation, objectives: Objectives, space: Space, start: Knobs | None) -> Plan:
    """Find the knobs whose gain is highest, among those whose gain holds across the noise scale's interval.

    So a clear reading moves the batch all the way, and a vague one hardly at all. The search for a split is near
    `start`, or global if that is None.
    """
    now = observation.knobs
    objective = objectives.likely
    best_in = partial(search, objective, batch_multiple=observation.limits.batch_multiple)
    same_split = {**space, "trainers": (now.trainers, now.trainers)}
    if space["trainers"] == same_split["trainers"]:
        staying = moving = best_in(same_split, now)
    else:
        moving = best_in(space, start)
        if moving.trainers != now.trainers:  # until the move is made, don't take the concurrency from what it needs
            low, high = space["concurrency"]
            same_split["concurrency"] = max(low, min(now.concurrency, moving.concurrency)), high
        staying = best_in(same_split, now)
    trimmed = {knobs: _without_negligible_changes(objective, now, knobs) for knobs in {staying, moving}}
    options = [trimmed[staying], trimmed[moving]]
    staying, moving = _with_lowest_limits(objective, options, space, policy.planner.staleness_tolerance)

    staying_ratios, moving_ratios = objectives.at_cost_extremes(staying, moving).T
    return Plan(
        staying=staying,
        staying_gain=float(staying_ratios.min()) - 1,
        moving=moving,
        moving_gain=float(moving_ratios.min()) - 1,
        gain_of_the_move=float((moving_ratios / np.maximum(staying_ratios, 1)).min()) - 1,
    )


def _without_negligible_changes(objective: Objective, now: Knobs, best: Knobs) -> Knobs:
    """Leave the batch size and the concurrency as they are if changing them adds next to nothing."""
    same_batch = best._replace(batch_groups=now.batch_groups)
    same_concurrency = best._replace(concurrency=now.concurrency)
    both_same = same_batch._replace(concurrency=now.concurrency)
    options = [both_same, same_batch, same_concurrency]
    best_score, *scores = objective(settings_of(best, *options)).tolist()
    for option, score in zip(options, scores, strict=True):
        if score >= best_score * (1 - NEGLIGIBLE_GAIN):
            return option
    return best


def _with_lowest_limits(objective: Objective, options: list[Knobs], space: Space, tolerance: float) -> list[Knobs]:
    """Give each option the lowest staleness limit that is nearly its best. Not all the harm of lag can be measured."""
    low, high = space["max_staleness"]
    limits = range(low, high + 1)
    variants = [option._replace(max_staleness=limit) for option in options for limit in limits]
    table = objective(settings_of(*variants)).reshape(len(options), len(limits))
    chosen = []
    for option, scores in zip(options, table.tolist(), strict=True):
        enough = max(scores) * (1 - tolerance)
        good_limits = [limit for limit, score in zip(limits, scores, strict=True) if score >= enough]
        chosen.append(option._replace(max_staleness=min(good_limits, default=low)))
    return chosen
