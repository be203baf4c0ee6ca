"""Measures how much the expected reward has risen, from stale samples that no update has been trained on yet.

Such a response was drawn by old weights. Let `A` be its reward less the mean of the others in its group, and `w` its
probability now over that under its sampler. Then `mean(A (w - 1))` is the rise in the expected reward since it was
drawn. The comparison is paired, so the prompts' difficulty cancels.

Two things turn that into the gain of one step, for responses of any length:

- `w - 1` is a sum over tokens, of `r - 1` times the ratio of all the tokens before, where `r` is the token's own ratio.
  Each term is divided by its token's lag, so a response may span several versions. Tokens at lag 0 show nothing, and
  are taken to have gained like the others. A sampler that keeps its KV cache through a change of weights is a little
  older than its lag says, so the gain of such a response reads high.
- The ratio of many tokens is so scattered that a batch can't average it. So the product starts again from 1 once it has
  wandered far. That leaves out how distant tokens gain together, which is small beside what each gains alone.

Old samples show only the responses that the old weights were likely to give. After a leap, the new weights give others,
and the estimate sees a fraction of the gain or of the loss. So it is then missing.

This module doesn't import torch, so the simulator and other people's loops share it with the trainer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainer.advantages import centered
from trainer.ess import MAX_LOG_WEIGHT

STRETCH_VARIANCE = 0.5
"""The product of ratios starts again each time that their squared logarithms add up to this."""
LEAST_STALE_SHARE = 0.2
"""With fewer stale tokens than this share, they can't stand for the rest."""
LEAP = 0.5
"""A token's move is `|r - 1| / (r + 1)`, which is this if its probability has tripled or fallen to a third.

The weights have leapt if the mean move is larger. Each token counts by its own move, so that the many tokens that any
weights are sure of don't hide a leap.
"""


class GainTerms(NamedTuple):
    """Sums over some responses of one group. Each is weighed by its leave-one-out advantage, or by the size of that."""

    gain: float = 0.0
    drift_loss: float = 0.0
    stale_weight: float = 0.0
    weight: float = 0.0
    moves: float = 0.0
    squared_moves: float = 0.0


class Gain(NamedTuple):
    reward_gain: float | None
    """The rise in the expected reward for one step, as a mean over the steps since the tokens were sampled.

    It is None if the weights have moved too far for these samples to show it.
    """
    reward_gain_error: float | None
    """Its standard error."""
    drift_loss: float
    """The reward that was lost over all those steps because they went beyond where it is linear in the log-ratios.

    It grows with the square of the distance, where the rest of the gain grows in proportion to it.
    """


def advantage_weights(rewards: Sequence[float]) -> list[float]:
    """Each response's leave-one-out advantage, divided by the size of its group."""
    others = max(len(rewards) - 1, 1)
    return [advantage / others for advantage in centered(rewards)]


def gain_terms(
    log_ratios: NDArray[np.floating],
    lags: NDArray[np.integer],
    lengths: NDArray[np.integer],
    weights: NDArray[np.floating],
) -> NDArray[np.float64]:
    """Return a row of `GainTerms` for each response.

    `log_ratios` (the trainer's log-probability less the sampler's) and `lags` cover the responses' tokens, end to end.
    `lengths` and `weights`, from `advantage_weights`, have a value for each response.
    """
    responses = np.arange(len(lengths)).repeat(lengths)
    is_stale = lags > 0
    logs = np.where(is_stale, log_ratios, 0.0).astype(np.float64).clip(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)
    rises = np.expm1(logs)
    moves = np.abs(rises) / (rises + 2)

    opens_response = _differs_from_previous(responses)
    stretches = np.trunc(_sums_before(logs**2, opens_response) / STRETCH_VARIANCE)
    opens_stretch = opens_response | _differs_from_previous(stretches)
    changes = np.exp(_sums_before(logs, opens_stretch)) * rises

    def by_response(values: NDArray[np.generic]) -> NDArray[np.float64]:
        return np.bincount(responses, values, len(lengths))  # type: ignore[return-value]

    sizes = np.abs(weights)
    columns = [
        weights * by_response(changes / np.maximum(lags, 1)),
        weights * by_response(logs - changes),
        sizes * by_response(is_stale) / np.maximum(lengths, 1),
        sizes,
        sizes * by_response(moves),
        sizes * by_response(moves**2),
    ]
    return np.array(columns).T


def measured_gain(by_group: ArrayLike, groups: int) -> Gain | None:
    """Estimate the gain from each group's summed `GainTerms`, or return None if they can't show it.

    `groups` also counts those whose rewards were all equal. Their terms are 0, so they may be left out of `by_group`.
    """
    table = np.asarray(by_group, dtype=np.float64).reshape(-1, len(GainTerms._fields))
    total = GainTerms(*table.sum(axis=0).tolist())
    if groups < 2 or not np.isfinite(table).all() or total.stale_weight <= LEAST_STALE_SHARE * total.weight:
        return None
    if total.squared_moves > LEAP * total.moves:
        return Gain(None, None, total.drift_loss / groups)
    gain = total.gain / groups
    squares = float(table[:, 0] @ table[:, 0])
    variance = max(0.0, squares - groups * gain**2) / (groups - 1)
    stale_share = total.stale_weight / total.weight
    return Gain(gain / stale_share, math.sqrt(variance / groups) / stale_share, total.drift_loss / groups)


def _differs_from_previous(values: NDArray[np.number]) -> NDArray[np.bool_]:
    differs = np.ones(len(values), np.bool_)
    differs[1:] = values[1:] != values[:-1]
    return differs


def _sums_before(values: NDArray[np.float64], opens: NDArray[np.bool_]) -> NDArray[np.float64]:
    """For each place, the sum of the values before it, back to the latest place that `opens` marks."""
    before = values.cumsum() - values
    sums: NDArray[np.float64] = before - before[opens][opens.cumsum() - 1]
    return sums
