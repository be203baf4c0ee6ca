"""The effective sample size (ESS) of importance weights, `(sum w)^2 / (n sum w^2)`.

It is 1 on-policy, and 1/n when one weight dwarfs the rest. The weights are not truncated, since that would hide lag.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_LOG_WEIGHT = 30.0


class WeightSums(NamedTuple):
    tokens: int
    total: float
    squares: float
    logs: float = 0.0

    @property
    def kl(self) -> float:
        """The KL divergence from the sampler to the trainer, in nats a token: the mean of `w - 1 - log w`."""
        return max(0.0, (self.total - self.logs) / self.tokens - 1)

    @property
    def ess(self) -> float:
        return self.total**2 / (self.tokens * self.squares)


def pooled(parts: Iterable[WeightSums]) -> WeightSums:
    return WeightSums._make(map(sum, zip(*parts, strict=True)))


def sums_by_lag(log_weights: NDArray[np.float64], lags: NDArray[np.integer]) -> dict[int, WeightSums]:
    logs = np.clip(log_weights, -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)
    weights = np.exp(logs)
    columns = [np.bincount(lags, values).tolist() for values in (None, weights, weights**2, logs)]
    return {lag: WeightSums(*sums) for lag, sums in enumerate(zip(*columns, strict=True)) if sums[0]}


def sequence_ess(log_weights: list[float]) -> float:
    weights = np.exp(np.array(log_weights) - max(log_weights))
    return WeightSums(len(weights), float(weights.sum()), float(weights @ weights)).ess
