"""Scores a real run by its reward against time. No policy setting enters, so a policy can't change the measure."""

import math
from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from trimtab.records.step_record import StepRecord

POINTS = 40
EDGE_POINTS = 4
LEVELS = (0.5, 0.7, 0.9)
"""Runs are timed to these shares of the reward that the reference run gained."""
STANDARD_ERRORS = 3.0
CLIMB = (0.2, 0.8)
"""The middle of a climb lies between these shares of the whole gain."""


class RewardCurve(NamedTuple):
    times_s: list[float]
    rewards: list[float]

    @classmethod
    def of(cls, steps: Sequence[StepRecord]) -> "RewardCurve":
        """A long run's steps are merged, which smooths the curve and makes it small enough to keep in a study."""
        table = np.array([(step.time_s, step.reward_mean, step.groups) for step in steps], dtype=float)
        parts = np.array_split(table, min(POINTS, len(table)))
        return cls(*np.array([np.average(part[:, :2], axis=0, weights=part[:, 2]) for part in parts]).T.tolist())

    def mean_until(self, time_s: float) -> float:
        """The area under the curve, over its time. A run that learns sooner scores more, even if both end level."""
        times_s = np.array([0.0, *(each for each in self.times_s if each < time_s), time_s])
        return float(np.trapezoid(np.interp(times_s, self.times_s, self.rewards), times_s)) / time_s

    @property
    def ends(self) -> tuple[float, float]:
        """The reward at the start and at the end."""
        count = max(1, min(EDGE_POINTS, len(self.rewards) // 8))
        return float(np.mean(self.rewards[:count])), float(np.mean(self.rewards[-count:]))

    @property
    def rose(self) -> bool:
        """Whether the reward gained more than its jitter from one point to the next can explain."""
        if len(self.rewards) <= 3:
            return False
        first, last = self.ends
        jitter = float(np.median(np.abs(np.diff(self.rewards))))
        return last - first > STANDARD_ERRORS * jitter

    def speed_over(self, reference: "RewardCurve") -> float:
        """How many times sooner this run reached the rewards of the reference, whose reward must have risen."""
        first, last = reference.ends
        levels = [first + share * (last - first) for share in LEVELS]
        return geometric_mean(reference._time_to(level, first) / self._time_to(level, first) for level in levels)

    def _time_to(self, level: float, first: float) -> float:
        """Adds up the time spent below the level, so that one lucky step doesn't count as arriving.

        A run that ends below it is taken to go on at its mean pace.
        """
        _, last = self.ends
        if last < level:
            return self.times_s[-1] / max((last - first) / (level - first), 0.01)
        times_s = np.linspace(0, self.times_s[-1], 25 * POINTS)
        below = np.interp(times_s, self.times_s, self.rewards) < level
        return max(float(below.mean()) * self.times_s[-1], self.times_s[0])


def collapsed(steps: Sequence[StepRecord]) -> bool:
    """Whether the run collapsed at any time, even if it was rolled back or recovered."""
    return any(step.collapsed or step.rollbacks for step in steps)


def rising_part(steps: Sequence[StepRecord]) -> list[StepRecord]:
    """The steps in which the reward made the middle of its climb, or none if it never clearly rose.

    A climb may take ten steps or ten thousand, so ever more steps are averaged until one stands out from the jitter.
    """
    rewards = np.array([step.reward_mean for step in steps], dtype=float)
    size = 2
    while 2 * size <= len(rewards):
        count = len(rewards) // size
        means = rewards[: count * size].reshape(count, size).mean(axis=1)
        gains = means - means[0]
        error = math.sqrt(float(np.mean(np.diff(rewards) ** 2)) / size)  # that of the difference of two means
        by_luck = math.sqrt(2 * math.log(count / 2))  # the best of many is ahead by about so many errors
        if gains.max() > (STANDARD_ERRORS + by_luck) * error > 0:
            last = int(np.argmax(gains >= CLIMB[1] * gains.max()))
            first = int(np.flatnonzero(gains[:last] <= CLIMB[0] * gains.max())[-1])
            return list(steps[first * size : (last + 1) * size])
        size *= 2
    return []
