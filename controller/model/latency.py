"""Decode latency: `k0 + k1 n + k2 kv_tokens + k3 max(0, n - knee)`, for `n` running sequences.

`k0` is the time to read the weights, and `k2` to read a cached token. Past the knee, compute is the bottleneck.
No coefficient is negative, so latency is positive and never falls with load.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from controller.model.fitting import Array, fit_relative

Number = TypeVar("Number", float, Array)

HINGE_ERROR_RATIO = 0.6
"""A new knee is used only if it cuts the error to this share. A smaller cut may only be fitting noise."""


@dataclass(frozen=True)
class LatencyCurve:
    base_s: float
    per_sequence_s: float
    per_kv_token_s: float
    knee_sequences: float = 0.0
    past_knee_s: float = 0.0

    def __call__(self, sequences: Number, kv_tokens: Number) -> Number:
        # The product is max(0, n - knee) for an array, and keeps a single number a plain float.
        past_knee = (sequences - self.knee_sequences) * (sequences > self.knee_sequences)
        linear = self.base_s + self.per_sequence_s * sequences + self.per_kv_token_s * kv_tokens
        return linear + self.past_knee_s * past_knee

    def slowed(self, factor: float) -> "LatencyCurve":
        return LatencyCurve(
            base_s=self.base_s * factor,
            per_sequence_s=self.per_sequence_s * factor,
            per_kv_token_s=self.per_kv_token_s * factor,
            knee_sequences=self.knee_sequences,
            past_knee_s=self.past_knee_s * factor,
        )


def fit_latency(sequences: Array, kv_tokens: Array, seconds: Array, known_knee: float = math.inf) -> LatencyCurve:
    """Fit a curve with the known knee, or with none, unless another knee fits far better."""
    line = np.column_stack([np.ones(len(seconds)), sequences, kv_tokens])

    def curve_with(knee: float) -> LatencyCurve:
        features = np.column_stack([line, np.maximum(0, sequences - knee)])
        base_s, per_sequence_s, per_kv_token_s, past_knee_s = fit_relative(features, seconds).tolist()
        return LatencyCurve(base_s, per_sequence_s, per_kv_token_s, knee if past_knee_s else 0.0, past_knee_s)

    def error(curve: LatencyCurve) -> float:
        return max(float(np.abs(curve(sequences, kv_tokens) / seconds - 1).mean()), 1e-6)

    usual = curve_with(known_knee)
    terms = line.shape[1]
    knees = np.unique(sequences.round())[terms - 1 : -terms].tolist()  # each side has enough loads to fix a line
    if not knees:
        return usual
    stride = math.isqrt(len(knees))
    rough = min(range(0, len(knees), stride), key=lambda index: error(curve_with(knees[index])))
    best = min(map(curve_with, knees[max(rough - stride + 1, 0) : rough + stride]), key=error)
    return best if error(best) < HINGE_ERROR_RATIO * error(usual) else usual
