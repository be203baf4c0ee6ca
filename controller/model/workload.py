"""The workload: prompt and response lengths, what an environment adds, and the share of groups that are skipped."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from controller.model.fitting import Array

TAIL_DAMPING = 0.8
"""Shrinks the tail's exponent, because long responses are rarer than a power law fitted to the tail suggests."""
UNSEEN_WAIT_FACTOR = 1.25
"""Waits have no known cap, so none is expected to exceed the longest so far by more than this factor."""


@dataclass(frozen=True)
class Lengths:
    """The distribution of response lengths in tokens, after they are cut at `cap`."""

    mean: float
    mean_square: float
    longest: Array
    """A sorted sample of the longest response in a group."""
    cap: int

    @property
    def mean_age(self) -> float:
        """The mean length so far of a running rollout. Long rollouts run for longer, so they count for more."""
        return self.mean_square / (2 * self.mean)

    @cached_property
    def longest_mean(self) -> float:
        return float(self.longest.mean())

    def slowest_of(self, groups: Array, quantiles: Array) -> Array:
        """Quantiles of the longest response among `groups` groups: a row for each quantile."""
        return _slowest_of(self.longest, self.cap, groups, quantiles)


@dataclass(frozen=True)
class Episodes:
    """What an environment adds to a rollout. The first three are means over episodes."""

    turns: float
    observation_tokens: float
    wait_s: float
    median_call_s: float
    longest_waits_s: Array
    """A sorted sample of the longest total wait among a group's episodes."""
    most: float
    """The most episodes that may be in flight."""

    def slowest_of(self, groups: Array, quantiles: Array) -> Array:
        sample = np.maximum(self.longest_waits_s, 1e-9)
        return _slowest_of(sample, UNSEEN_WAIT_FACTOR * sample[-1], groups, quantiles)


def _slowest_of(sample: Array, cap: float, groups: Array, quantiles: Array) -> Array:
    count = len(sample)
    beyond = (1 - quantiles[:, None] ** (1 / groups)) * count  # how many of the sample would be longer
    observed = sample[np.maximum(count - 1 - beyond.astype(int), 0)]
    # Rare stalls matter most, and the sample has too few of them, so extrapolate its tail (Hill's estimator).
    tail = sample[-math.isqrt(count) :]
    exponent = TAIL_DAMPING * np.log(tail / tail[0]).mean()
    extended = np.minimum(tail[0] * (len(tail) / np.maximum(beyond, 1e-9)) ** exponent, cap)
    return np.where(beyond < len(tail) / 2, extended, observed)


@dataclass(frozen=True)
class Workload:
    group_size: int
    prompt_tokens: float
    lengths: Lengths
    skipped_share: float = 0.0
    episodes: Episodes | None = None

    @property
    def observation_tokens(self) -> float:
        return self.episodes.observation_tokens if self.episodes else 0.0

    @property
    def given_tokens(self) -> float:
        """The tokens in a running rollout's context that it didn't generate. It has half of its observations so far."""
        return self.prompt_tokens + self.observation_tokens / 2

    @property
    def context_tokens(self) -> float:
        return self.given_tokens + self.lengths.mean_age
