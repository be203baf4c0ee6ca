"""The workload: prompt and response lengths, what an environment adds, and the share of groups that are skipped."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from controller.model.fitting import Array

STRAGGLER_NODES, STRAGGLER_WEIGHTS = np.polynomial.laguerre.laggauss(6)
STRAGGLER_QUANTILES = -np.expm1(-STRAGGLER_NODES)
"""An expectation over the longest response is a weighted sum over these quantiles, which reach far into its tail."""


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
        count = len(self.longest)
        beyond = (1 - quantiles[:, None] ** (1 / groups)) * count  # how many of the sample would be longer
        observed = self.longest[np.maximum(count - 1 - beyond.astype(int), 0)]
        tail = self.longest[-math.isqrt(count) :]
        exponent = np.log(tail / tail[0]).mean()
        extended = np.minimum(tail[0] * (len(tail) / np.maximum(beyond, 1e-9)) ** exponent, self.cap)
        return np.where(beyond < len(tail) / 2, extended, observed)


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

    @cached_property
    def wait_bins(self) -> tuple[Array, Array]:
        """The longest waits in bins that narrow toward the top: the edges, as shares of the sample, and the means."""
        count = len(self.longest_waits_s)
        from_the_top = np.geomspace(1, count, 2 * count.bit_length()).round().astype(int)
        edges = np.unique(np.append(count - from_the_top, count))
        return edges / count, np.add.reduceat(self.longest_waits_s, edges[:-1]) / np.diff(edges)


class Stragglers(NamedTuple):
    """What a batch's slowest group may be like: a row for each possibility, and a column for each batch size."""

    tokens: Array
    waits_s: Array | float
    chances: Array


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

    def stragglers(self, groups: Array) -> Stragglers:
        """Waits come in clumps, such as one slow call or two, and a quantile would jump between them as a batch grows.

        So with an environment the possibilities are fixed, and only their chances depend on the batch size.
        """
        if not self.episodes:
            return Stragglers(self.lengths.slowest_of(groups, STRAGGLER_QUANTILES), 0.0, STRAGGLER_WEIGHTS[:, None])
        edges, waits_s = self.episodes.wait_bins
        tokens = self.lengths.slowest_of(np.ones(1), (edges[:-1] + edges[1:]) / 2)
        return Stragglers(tokens, waits_s[:, None], np.diff(edges[:, None] ** groups, axis=0))
