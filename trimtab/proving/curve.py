"""A run's held-out curve, as its summary stores it under `held_out`. This module doesn't import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Point:
    hours: float
    reward: float
    error: float
    """The standard error of `reward`, over the held-out prompts."""
    rise_error: float
    """That of the rise since the start, with each prompt compared to itself."""
    change_error: float
    """That of the change since the point before."""
    prompts: int
    steps: int
    steps_with_gain: int
    gain: float
    """The measured part of the run's gain so far, without the steps that a rollback has undone."""
    gain_error: float
    drift_loss: float
    """The sum of that reading over the steps with a gain, even those that were undone."""
    settings: dict[str, float]
    """The knobs and the learning rate of the latest step."""
    workload: dict[str, float]
    """The simulated lengths of the groups trained since the point before."""
    bridged_steps: int = 0
    """The steps whose gain was taken from the training reward."""
    whole_gain: float | None = None
    """The run's gain with those steps, as `reward_gain_sum` shows it."""
    whole_gain_error: float | None = None


def hours_to(target: float, curve: Sequence[Point]) -> float | None:
    """When the curve first reaches the target, along straight lines between its points. None if it never does."""
    if curve[0].reward >= target:
        return curve[0].hours
    for before, after in pairwise(curve):
        if after.reward >= target:
            share = (target - before.reward) / (after.reward - before.reward)
            return before.hours + share * (after.hours - before.hours)
    return None
