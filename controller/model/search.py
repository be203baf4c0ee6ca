"""Finds the best knobs for any objective that scores arrays of settings."""

import math
from collections.abc import Callable, Mapping
from itertools import product

import numpy as np

from controller.knobs import KNOBS, Knob, Knobs, clamp
from controller.model.fitting import Array
from controller.model.pipeline import Settings

Objective = Callable[[Settings], Array]
Space = Mapping[Knob, tuple[int, int]]
"""The lowest and highest value of each knob."""
Axes = dict[Knob, list[int]]
"""The values to try for each knob."""

GRID_POINTS = 8
LARGEST_ON_GRID = 4096
STRIDES = (0.1, 0.4)
"""A climb tries changing a knob by these shares."""


def settings_of(*candidates: Knobs) -> Settings:
    return Settings(*np.array(candidates, dtype=float).T)


def search(objective: Objective, space: Space, start: Knobs | None = None, batch_multiple: int = 1) -> Knobs:
    """Hill-climb from `start`. If that is None, climb from the best point of a coarse grid in each kind of layout."""
    if batch_multiple > 1:
        return _search_in_units(objective, space, start, batch_multiple)
    starts = _coarse_starts(objective, space) if start is None else [start]
    summits = [_climb(objective, space, point) for point in starts]
    best, _ = max(summits, key=lambda summit: summit[1])
    return best


def _search_in_units(objective: Objective, space: Space, start: Knobs | None, unit: int) -> Knobs:
    """Search with the batch size counted in units of this many groups."""

    def objective_in_units(settings: Settings) -> Array:
        return objective(settings._replace(batch_groups=settings.batch_groups * unit))

    low, high = space["batch_groups"]
    most_units = max(high // unit, 1)
    fewest_units = clamp(math.ceil(low / unit), 1, most_units)
    if start is not None:
        start = start._replace(batch_groups=start.batch_groups // unit)
    found = search(objective_in_units, {**space, "batch_groups": (fewest_units, most_units)}, start)
    return found._replace(batch_groups=found.batch_groups * unit)


def _coarse_starts(objective: Objective, space: Space) -> list[Knobs]:
    axes = {knob: _spread(*space[knob], knob) for knob in KNOBS}
    _, most_trainers = space["trainers"]
    # The layout in which every slot trains is searched separately, because it behaves unlike its neighbours.
    layouts: list[Axes] = [{**axes, "trainers": [most_trainers]}]
    if fewer_trainers := axes["trainers"][:-1]:
        layouts += [{**axes, "trainers": fewer_trainers, "lending": [lending]} for lending in axes["lending"]]
    return [_best(objective, layout)[0] for layout in layouts]


def _climb(objective: Objective, space: Space, point: Knobs) -> tuple[Knobs, float]:
    """Hill-climb in all knobs at once. The optimum lies on a ridge, where moving one knob alone makes things worse."""
    score = -np.inf
    while True:
        neighbours = {knob: _around(point.get(knob), *space[knob], knob) for knob in KNOBS}
        best, best_score = _best(objective, neighbours)
        if best == point or not best_score > score:
            return best, best_score
        point = best
        score = best_score


def _best(objective: Objective, axes: Axes) -> tuple[Knobs, float]:
    places = np.indices([len(axes[knob]) for knob in KNOBS]).reshape(len(KNOBS), -1)
    grid = np.array([np.array(axes[knob], dtype=float)[row] for knob, row in zip(KNOBS, places, strict=True)])
    scores = np.nan_to_num(objective(Settings(*grid)), nan=-np.inf)
    return Knobs(*map(int, grid[:, scores.argmax()])), float(scores.max())


def _spread(low: int, high: int, knob: Knob) -> list[int]:
    if knob == "trainers":
        return sorted({round(value) for value in np.linspace(low, high, GRID_POINTS)})
    if knob in ("max_staleness", "lending"):
        return sorted({round(value) - 1 for value in np.geomspace(low + 1, high + 1, GRID_POINTS // 2)})
    return sorted({round(value) for value in np.geomspace(low, clamp(LARGEST_ON_GRID, low, high), GRID_POINTS)})


def _around(value: int, low: int, high: int, knob: Knob) -> list[int]:
    """The values to try near `value`. It comes first itself, so that a tie changes nothing."""
    if knob in ("max_staleness", "lending"):
        offsets = [1]
    elif knob == "trainers":
        offsets = [1, max(1, round(min(STRIDES) * min(value, high + 1 - value)))]
    else:
        offsets = [max(1, round(share * value)) for share in STRIDES]
    near = [value + sign * offset for offset, sign in product(offsets, (-1, 1))]
    return list(dict.fromkeys(clamp(other, low, high) for other in (value, *near)))
