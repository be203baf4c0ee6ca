"""The gradient noise scale (McCandlish et al.), from two halves of one step.

If each group's gradient has mean `G` and covariance `Sigma`, the sum `g_j` over `n_j` groups has
`E|g_j|^2 = n_j^2 |G|^2 + n_j tr(Sigma)`. The halves and their total give enough equations for both unknowns.

The norms are taken in Adam's metric, as in AdaptDL. Adam divides each weight's gradient by its usual size, so a few
weights with large gradients matter no more to it than the others, although they would dominate a plain norm.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.config import ADAM_BETAS, ADAM_EPSILON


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


def halves_norms(
    first: Any, second: Any, mean_square: Any, clip: float, beta: float = ADAM_BETAS[1], epsilon: float = ADAM_EPSILON
) -> list[Any]:
    """Return three sums over a piece of the weights, for `noise_for_adam`. The pieces are flat arrays or tensors.

    `mean_square` is Adam's second moment before the step, and `clip` the factor that clipping puts on the gradient.
    The metric counts the halves' own squares too, or a weight that Adam has rarely seen would dwarf the rest.
    It doesn't count their sum's square, which would hide just the agreement between them that is being measured.
    """
    squares = first * first + second * second
    metric = 1 / (squares + mean_square * (beta / (1 - beta) / clip**2) + epsilon**2)
    return [squares.sum(), squares @ metric, (first * metric) @ second]


def noise_for_adam(sizes: list[int], sums: Sequence[float]) -> NoiseEstimate:
    """Estimate the noise from the totals of `halves_norms`. The metric is scaled to keep the halves' plain norms."""
    plain, within, across = sums
    return estimate_noise(sizes, [plain], plain * (1 + 2 * across / within) if within else plain)


def estimate_noise(sizes: list[int], squared_norms: list[float], total_squared_norm: float) -> NoiseEstimate:
    """Estimate the noise from the squared norms of each part's contribution to the batch gradient, and of their sum.

    The batch gradient is a mean over groups. The result is scaled to one group, so steps of any size can be averaged.
    """
    groups = sum(sizes)
    within = sum(squared_norms)
    size_squares = sum(size**2 for size in sizes)
    signal = (total_squared_norm - within) / (groups**2 - size_squares)
    variance = (within - size_squares * signal) / groups
    return NoiseEstimate(signal * groups**2, variance * groups**2)
