"""Fits a model's decode latency curve to the intervals between scrapes of its engines."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from controller.model.latency import LatencyCurve, fit_latency
from trimtab.advise.engines.history import Point
from trimtab.config.profile import Decode

MIN_POINTS = 5
MIN_SPREAD = 1.5
"""The least ratio of the highest load to the lowest. Over a narrower range, the fitted slope is noise."""
MAX_POINTS = 5000


@dataclass(frozen=True)
class Fit:
    curve: LatencyCurve
    points: int
    fewest_sequences: float
    most_sequences: float
    median_error: float

    def tokens_per_s(self, sequences: float, context_tokens: float) -> float:
        return sequences / self.curve(sequences, sequences * context_tokens)

    def as_result(self) -> dict[str, Any]:
        return {
            "decode": Decode.of(self.curve).model_dump(),
            "points": self.points,
            "sequences": [self.fewest_sequences, self.most_sequences],
            "median_error": self.median_error,
        }


def fit(points: list[Point]) -> Fit | None:
    """Fits a curve. Returns None if there are too few points, or the load didn't vary enough."""
    points = points[:: 1 + len(points) // MAX_POINTS]
    sequences = np.array([point.sequences for point in points])
    if len(points) < MIN_POINTS or sequences.max() < MIN_SPREAD * sequences.min():
        return None
    all_have_kv = all(point.kv_tokens is not None for point in points)
    kv_tokens = np.array([point.kv_tokens if all_have_kv else 0.0 for point in points])
    seconds = np.array([point.latency_s for point in points])
    curve = fit_latency(sequences, kv_tokens, seconds)
    error = float(np.median(np.abs(curve(sequences, kv_tokens) / seconds - 1)))
    return Fit(curve, len(points), float(sequences.min()), float(sequences.max()), error)
