"""The lengths of a scenario's responses, in the form that the performance model takes."""

import math
from functools import cache, lru_cache

import numpy as np

from controller.model.fitting import Array
from controller.model.workload import Lengths

SAMPLED_GROUPS = 2**15


def lognormal_lengths(mean: float, sigma: float, within_sigma: float, group_size: int, cap: int) -> Lengths:
    """Lognormal lengths. `mean` is uncapped, and log length has deviation `sigma`, `within_sigma` of it in a group."""
    mu = math.log(mean) - sigma**2 / 2
    within_share = round(within_sigma / sigma, 3) if sigma else 0.0
    longest = np.exp(mu + sigma * _standard_longest(group_size, within_share))
    capped_mean = capped_moment(1, mu, sigma, cap)
    mean_square = capped_moment(2, mu, sigma, cap)
    return Lengths(capped_mean, mean_square, np.clip(longest, 1, cap), cap)


def capped_moment(power: int, mu: float, sigma: float, cap: float) -> float:
    """`E[min(X, cap)^power]` for a lognormal `X`."""
    if sigma == 0:
        return float(min(math.exp(mu), cap) ** power)
    z = (math.log(cap) - mu) / sigma
    below = math.exp(power * mu + (power * sigma) ** 2 / 2) * math.erfc((power * sigma - z) / math.sqrt(2)) / 2
    return float(below + cap**power * math.erfc(z / math.sqrt(2)) / 2)


@lru_cache(maxsize=16)
def _standard_longest(group_size: int, within_share: float) -> Array:
    shared, best_of_group = _standard_groups(group_size)
    return np.sort(math.sqrt(1 - within_share**2) * shared + within_share * best_of_group)


@cache
def _standard_groups(group_size: int) -> tuple[Array, Array]:
    """Standard normal draws for each group and its longest response. A fixed seed keeps predictions repeatable."""
    draws = np.random.default_rng(0).standard_normal((SAMPLED_GROUPS, group_size + 1))
    return draws[:, 0], draws[:, 1:].max(axis=1)
