"""Finds the knee, the decode batch size past which compute is the bottleneck. The linear online fit can't find it."""

from dataclasses import dataclass, field

import numpy as np

from controller.model.fitting import Array
from controller.model.latency import LatencyCurve, fit_latency

KEPT_POINTS = 96


@dataclass(frozen=True)
class KneeSearch:
    points: Array = field(default_factory=lambda: np.zeros(0))
    """The sequences, KV tokens and seconds of each recent decode reading, flattened into one array."""
    sequences: float = np.inf

    def add(self, points: Array) -> "KneeSearch":
        usable = points[np.isfinite(points).all(axis=1) & (points > 0).all(axis=1)]
        return KneeSearch(np.append(self.points, usable)[-KEPT_POINTS * points.shape[1] :], self.sequences)

    def better_curve(self) -> LatencyCurve | None:
        if not self.points.size:
            return None
        sequences, kv_tokens, seconds = self.points.reshape(-1, 3).T
        curve = fit_latency(sequences, kv_tokens, seconds, self.sequences)
        return curve if curve.past_knee_s and curve.knee_sequences != self.sequences else None
