"""A linear model with no negative term, fitted as readings arrive.

A steady run gives nearly the same reading each time, which fixes the total but not how it divides among the terms. So
the fit has two parts. The shape has a long memory, and changes only where the readings vary. The level is one factor on
the whole shape, with a short memory, so it follows a slowdown within a few steps.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from controller.knobs import clamp
from controller.model.fitting import Array, solve_nonnegative
from controller.signals.average import NORMAL_QUANTILE, STEP_SCATTER, Average

STIFFNESS = 0.03
"""How strongly the shape resists change in directions in which the readings don't vary."""
OUTLIER_FACTOR = 20.0
OUTLIER_STEPS = 3
"""Readings that miss the fit by more than OUTLIER_FACTOR are ignored until they have lasted this many steps."""


@dataclass(frozen=True)
class OnlineFit:
    guessed_shares: tuple[float, ...]
    """How the first reading is divided among the terms, when no profile gives the shape."""
    shape: Array | None = None
    level: Average = field(default_factory=Average)
    gram: Array | float = 0.0
    moment: Array | float = 0.0
    weight: float = 0.0
    doubted_steps: int = 0
    """For how many steps in a row the readings have been ignored as outliers."""

    @property
    def coefficients(self) -> list[float]:
        assert self.shape is not None
        return [float(value) * self.level.mean_or(1.0) for value in self.shape]

    def tilted(self, term: int, direction: int) -> list[float]:
        """The coefficients if one term is at the upper (1) or lower (-1) end of its interval, and the rest make up."""
        assert self.shape is not None
        typical = np.divide(self.moment, self.weight)
        covariance = np.linalg.pinv(
            self.gram / np.outer(typical + 1e-30, typical + 1e-30) + STIFFNESS * np.eye(len(typical))
        )
        scatter = math.hypot(math.sqrt(self.level.variance) / self.level.mean, STEP_SCATTER / self.level.samples)
        shares = self.shape * typical
        total = shares.sum()
        share = shares[term] + direction * NORMAL_QUANTILE * scatter * math.sqrt(covariance[term, term])
        shares[term] = 0.0
        shares[0] += 1e-9  # so that there is a term to make up
        shares *= (total - clamp(share, 0.0, total)) / shares.sum()
        shares[term] = clamp(share, 0.0, total)
        shape = np.divide(shares, typical, out=self.shape.copy(), where=typical > 0)
        return [float(value) * self.level.mean for value in shape]

    def add(
        self, features: Array, targets: Array, weights: Array, step: int, half_lives: tuple[float, float]
    ) -> "OnlineFit":
        """Refit with one step's readings. `half_lives` are those of the level and of the shape, in steps."""
        usable = np.isfinite(features).all(axis=1) & (features >= 0).all(axis=1) & (targets > 1e-9) & (targets < 1e9)
        if not usable.any():
            return self
        level_half_life, shape_half_life = half_lives
        rows = features[usable] / targets[usable, None]
        weights = weights[usable] / weights[usable].sum()
        mean_row = weights @ rows
        shape = self._guess(mean_row) if self.shape is None else self.shape
        level = self.level.mean_or(1 / max(float(mean_row @ shape), 1e-30))
        if not 1 / OUTLIER_FACTOR < level * mean_row @ shape < OUTLIER_FACTOR:
            if self.doubted_steps + 1 < OUTLIER_STEPS:
                return replace(self, doubted_steps=self.doubted_steps + 1)
            return OnlineFit(self.guessed_shares).add(features[usable], targets[usable], weights, step, half_lives)

        kept = 0.5 ** ((step - self.level.step) / shape_half_life)
        gram = self.gram * kept + (rows.T * weights) @ rows * level**2
        moment = self.moment * kept + mean_row * level
        weight = self.weight * kept + 1
        typical = moment / weight
        pull = STIFFNESS * typical**2
        shape = np.where(typical > 0, solve_nonnegative(gram + np.diag(pull), moment + pull * shape), shape)
        new_level = self.level.add(1 / max(float(mean_row @ shape), 1e-30), step, level_half_life)
        return OnlineFit(self.guessed_shares, shape, new_level, gram, moment, weight)

    def _guess(self, mean_row: Array) -> Array:
        return np.divide(self.guessed_shares, mean_row, out=np.zeros(len(mean_row)), where=mean_row > 0)
