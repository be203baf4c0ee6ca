"""The gradient noise scale (McCandlish et al.), from two halves of one step.

If each group's gradient has mean `G` and covariance `Sigma`, the sum `g_j` over `n_j` groups has
`E|g_j|^2 = n_j^2 |G|^2 + n_j tr(Sigma)`. The halves and their total give enough equations for both unknowns.
"""

import random
from typing import NamedTuple


class NoiseEstimate(NamedTuple):
    """One step's unbiased estimates. They are noisy and can be negative, so average each one before dividing them."""

    signal: float
    """|G|^2"""
    variance: float
    """tr(Sigma)"""


def random_halves(groups: int, seed: int) -> list[list[int]]:
    """Split the groups in two at random. Halves sorted by length would differ for a reason other than noise."""
    order = random.Random(seed).sample(range(groups), groups)
    return [order[: groups // 2], order[groups // 2 :]]


def estimate_noise(sizes: list[int], squared_norms: list[float], total_squared_norm: float) -> NoiseEstimate:
    """Estimate the noise from the squared norms of each part's contribution to the batch gradient, and of their sum.

    The batch gradient is a mean over groups. The result is scaled to one group, so steps of any size can be averaged.
    """
    groups, within, size_squares = sum(sizes), sum(squared_norms), sum(size**2 for size in sizes)
    signal = (total_squared_norm - within) / (groups**2 - size_squares)
    variance = (within - size_squares * signal) / groups
    return NoiseEstimate(signal * groups**2, variance * groups**2)
