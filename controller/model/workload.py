"""The workload: prompt and response lengths, what an environment adds, and the share of groups that are skipped."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from controller.model.fitting import Array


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
        """Quantiles of the longest response among `groups` groups: a row for each quantile.

        Rare stalls matter most, and the sample has too few of them, so its tail is extrapolated (Hill's estimator).
        """
        beyond = _beyond(self.longest, groups, quantiles)
        tail = self.longest[-math.isqrt(len(self.longest)) :]
        exponent = np.log(tail / tail[0]).mean()
        extended = np.minimum(tail[0] * (len(tail) / np.maximum(beyond, 1e-9)) ** exponent, self.cap)
        return np.where(beyond < len(tail) / 2, extended, _from_the_top(self.longest, beyond))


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
        """The same for waits. A slow call or a timeout takes a set time, so their tail is not extrapolated."""
        return _from_the_top(self.longest_waits_s, _beyond(self.longest_waits_s, groups, quantiles))


def _beyond(sample: Array, groups: Array, quantiles: Array) -> Array:
    """How many of the sample would exceed each quantile of the largest of `groups` draws."""
    return (1 - quantiles[:, None] ** (1 / groups)) * len(sample)


def _from_the_top(sample: Array, beyond: Array) -> Array:
    return sample[np.maximum(len(sample) - 1 - beyond.astype(int), 0)]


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
