"""Chooses all the knobs together, to maximise goodput: learning progress per second."""

import math
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from controller.decision import Change
from controller.explain import explained
from controller.gate import Gate
from controller.knobs import Knob, Knobs, direction
from controller.model.fitting import Array
from controller.model.pipeline import Settings
from controller.model.search import Objective, Space, search, settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.estimates import Estimates
from controller.space import clamped, rate_limited

WORST_CASE_SHARE = 1 / 3
"""This share of a predicted gain must hold at the worse end of the noise scale's interval."""


class Plan(NamedTuple):
    best: Knobs
    split: Change | None
    """A role move. Its sure gain is what it adds to `settings`."""
    settings: Change | None
    """A change that needs no role move."""


def goodput(estimates: Estimates, slots: int, settings: Settings) -> Array:
    return _goodput_at(estimates, estimates.learning.noise_groups, slots, settings)


def plan(
    policy: Policy, observation: Observation, estimates: Estimates, space: Space, gate: Gate, start: Knobs | None
) -> Plan:
    """The best changes with and without a role move. The search is near `start`, or global if that is None."""
    now = observation.knobs
    measured = estimates.correction.layouts if estimates.correction else []

    def best_in(space: Space, start: Knobs | None, estimates: Estimates = estimates) -> Knobs:
        objective = _objective(policy, observation, estimates, gate)
        found = search(objective, space, start, observation.limits.batch_multiple)
        # A layout that was measured to be fast may stand alone, where no climb leads.
        options = [found, *(clamped(knobs, space) for knobs in measured)]
        return options[objective(settings_of(*options)).argmax()] if measured else found

    def cut_to_size(best: Knobs, estimates: Estimates) -> Change:
        return _one_change(policy, observation, _objective(policy, observation, estimates, gate), space, best)

    def at_cost_extremes(estimates: Estimates, *changes: Change) -> Array:
        options = settings_of(*(change.target for change in changes))
        return np.array([_objective(policy, observation, end, gate)(options) for end in estimates.at_cost_extremes()]).T

    same_split = {**space, "trainers": (now.trainers, now.trainers)}
    best = best_in(space, now if space == same_split else start)
    heading = direction(now.trainers, best.trainers)
    if heading:  # until the move is made, don't take the concurrency from what it needs
        low, high = space["concurrency"]
        same_split["concurrency"] = max(low, min(now.concurrency, best.concurrency)), high
    settings = cut_to_size(best_in(same_split, now) if heading else best, estimates)
    if settings.target != now:
        sure_gain = float(at_cost_extremes(estimates, settings).min()) - 1
        settings = replace(settings, sure_gain=sure_gain, heading="any")

    split = Change(now)
    if heading:  # how training scales with its slots is the least known cost, so go only as far as surely pays
        cautious = estimates.against_a_move(heading)
        split = cut_to_size(best_in(space, best, cautious), cautious)
        if direction(now.trainers, split.target.trainers) == heading:
            moved, stayed = at_cost_extremes(cautious, split, settings)
            sure_gain = float((moved / np.maximum(stayed, 1)).min()) - 1
            split = replace(split, sure_gain=sure_gain, pause_s=estimates.costs.move_s)

    def if_it_gains(change: Change) -> Change | None:
        return explained(change, observation, estimates) if (change.sure_gain or 0) > 0 else None

    return Plan(best, if_it_gains(split), if_it_gains(settings))


def _goodput_at(estimates: Estimates, noise_groups: Array | float, slots: int, settings: Settings) -> Array:
    """The goodput of each of the settings. A column of noise scales gives a row for each."""
    prediction = estimates.predict(slots, settings)
    progress = estimates.learning.progress_at(noise_groups, settings.batch_groups, prediction.lag)
    workable = (settings.trainers < slots) | (settings.lending > 0)
    return np.where(workable, progress / prediction.step_s, 0.0)


def _objective(policy: Policy, observation: Observation, estimates: Estimates, gate: Gate) -> Objective:
    """Goodput relative to today's. A gain counts only so far as a share of it holds across the noise scale's interval.

    So a clear reading moves the batch all the way, and a vague one hardly at all. Each step of the staleness limit also
    costs `planner.tolerance`, because not all the harm of lag can be measured.
    """
    noise_scales = estimates.noise_scales

    def scores(settings: Settings) -> Array:
        goodputs = _goodput_at(estimates, noise_scales, observation.limits.slots, settings)
        return goodputs * (1 - policy.planner.tolerance) ** settings.max_staleness

    today = scores(settings_of(observation.knobs))

    def objective(settings: Settings) -> Array:
        ratios = scores(settings) / today
        likely = ratios[0]
        credited: Array = np.minimum(likely, 1 + (ratios.min(axis=0) - 1) / WORST_CASE_SHARE)
        credited *= gate.uncontradicted(settings, observation.knobs, observation.step, policy.estimation.max_age_steps)
        return np.maximum(credited, 1e-6 * likely)  # so that the search can still climb among poor settings

    return objective


def _one_change(policy: Policy, observation: Observation, objective: Objective, space: Space, best: Knobs) -> Change:
    """As much of the way to `best` as is worth going, and as one decision may go."""
    now = observation.knobs
    wanted = _without_negligible_changes(objective, now, best, policy.planner.tolerance)
    limited = rate_limited(policy, observation, wanted)
    return Change(_with_room_for_backlog(limited, now, space), guard="rate_limit" if limited != wanted else None)


def _without_negligible_changes(objective: Objective, now: Knobs, best: Knobs, tolerance: float) -> Knobs:
    """Leave as many of the batch size, the concurrency and lending as they are as costs next to nothing."""
    knobs: tuple[Knob, ...] = ("batch_groups", "concurrency", "lending")
    subsets = [subset for size in range(len(knobs), 0, -1) for subset in combinations(knobs, size)]
    options = [best.changed({knob: now.get(knob) for knob in subset}) for subset in subsets]
    best_score, *scores = objective(settings_of(best, *options)).tolist()
    for option, score in zip(options, scores, strict=True):
        if score >= best_score * (1 - tolerance):
            return option
    return best


def _with_room_for_backlog(target: Knobs, now: Knobs, space: Space) -> Knobs:
    """Raise the limit along with a much smaller batch. Else the groups in flight would fall due in oversized steps."""
    if target.batch_groups > now.batch_groups / 2:
        return target
    backlog_groups = now.batch_groups * min(now.max_staleness, 2)
    backlog_steps = math.ceil(backlog_groups / target.batch_groups)
    _, highest = space["max_staleness"]
    return target._replace(max_staleness=max(target.max_staleness, min(backlog_steps, highest)))
