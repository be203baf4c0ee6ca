"""Arithmetic on series that have one value a step, with NaN for a missing value."""

import numpy as np

from controller.model.fitting import Array
from trimtab.report.run import Run

FEWEST_WINDOW_GROUPS = 64
WINDOWS_IN_A_RUN = 50


class Bins:
    """Pools neighbouring steps into at most `points` bins, one for each point of a chart."""

    def __init__(self, steps: int, points: int) -> None:
        self.width = max(1, -(-steps // points))
        self._starts = np.arange(0, steps, self.width)
        self._ends = np.minimum(self._starts + self.width, steps) - 1

    def last(self, values: Array) -> Array:
        return values[self._ends]

    def highest(self, values: Array) -> Array:
        return np.fmax.reduceat(values, self._starts)

    def lowest(self, values: Array) -> Array:
        return np.fmin.reduceat(values, self._starts)

    def mean(self, values: Array) -> Array:
        return self.ratio(values, np.ones(len(values)))

    def ratio(self, top: Array, bottom: Array) -> Array:
        """Each bin's sum of `top` over its sum of `bottom`, counting only the steps that have both."""
        known = np.isfinite(top + bottom)
        return _divided(*(np.add.reduceat(np.where(known, each, 0), self._starts) for each in (top, bottom)))


def window_groups(run: Run) -> int:
    """How many groups a reward is averaged over."""
    return max(FEWEST_WINDOW_GROUPS, int(np.nansum(run.groups)) // WINDOWS_IN_A_RUN)


def smoothed_reward(run: Run, groups: int) -> Array:
    """The mean reward over the latest steps that contain `groups` groups, so its noise is the same at any batch size.

    The value is NaN until that many groups are trained. A run that has fewer in all gets one value, at its end. Where a
    resume changed the reward, the mean starts again.
    """
    rewards = run.column("reward_mean")
    weights = np.where(np.isfinite(rewards), np.nan_to_num(run.groups, nan=1.0), 0)
    cuts = np.searchsorted(run.column("step"), sorted(run.reward_changes), side="right")
    parts = zip(np.split(np.nan_to_num(rewards), cuts), np.split(weights, cuts), strict=True)
    return np.concatenate([_trailing_mean(values, its_weights, groups) for values, its_weights in parts])


def _trailing_mean(values: Array, weights: Array, window: int) -> Array:
    counts, totals = (np.concatenate([[0], np.cumsum(each)]) for each in (weights, weights * values))
    starts = np.searchsorted(counts, counts[1:] - min(window, counts[-1]), side="right") - 1
    return np.where(starts >= 0, _divided(totals[1:] - totals[starts], counts[1:] - counts[starts]), np.nan)


def ends(values: Array) -> tuple[float, float] | None:
    """The first and last values that are not missing."""
    known = values[np.isfinite(values)]
    return (float(known[0]), float(known[-1])) if len(known) else None


def _divided(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)
