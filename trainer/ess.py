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

    @property
    def ess(self) -> float:
        return self.total**2 / (self.tokens * self.squares)


def pooled(parts: Iterable[WeightSums]) -> WeightSums:
    tokens, totals, squares = zip(*parts, strict=True)
    return WeightSums(sum(tokens), sum(totals), sum(squares))


def sums_by_lag(log_weights: NDArray[np.float64], lags: NDArray[np.int32]) -> dict[int, WeightSums]:
    weights = np.exp(np.clip(log_weights, -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT))
    chosen = {int(lag): weights[lags == lag] for lag in np.unique(lags)}
    return {lag: WeightSums(len(w), float(w.sum()), float(w @ w)) for lag, w in chosen.items()}


def sequence_ess(log_weights: list[float]) -> float:
    weights = np.exp(np.array(log_weights) - max(log_weights))
    return WeightSums(len(weights), float(weights.sum()), float(weights @ weights)).ess
