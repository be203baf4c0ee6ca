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
from controller.signals.average import NORMAL_QUANTILE, OUTLIER_FACTOR, STEP_SCATTER, Average

STIFFNESS = 0.03
"""How strongly the shape resists change, against a weight of 1 for each step's readings."""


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
    """For how many steps in a row the readings were ignored as outliers. After a half-life they are believed."""

    @property
    def coefficients(self) -> list[float]:
        assert self.shape is not None
        return [float(value) * self.level.mean_or(1.0) for value in self.shape]

    def tilted(self, direction: int) -> list[float]:
        """The coefficients if the last term is at the upper (1) or lower (-1) end of its interval.

        The other terms make up the difference, because the readings fix the total.
        """
        assert self.shape is not None
        typical = np.maximum(np.divide(self.moment, self.weight), 1e-30)
        precision = self.gram / np.outer(typical, typical) + STIFFNESS * np.eye(len(typical))
        scatter = math.hypot(math.sqrt(self.level.variance) / self.level.mean, STEP_SCATTER / self.level.samples)
        margin = NORMAL_QUANTILE * scatter * math.sqrt(np.linalg.inv(precision)[-1, -1])
        shares = self.shape * typical
        total = shares.sum()
        shares[-1] = clamp(shares[-1] + direction * margin, 0.0, total)
        shares[0] += 1e-9  # so that there is a term to make it up
        shares[:-1] *= (total - shares[-1]) / shares[:-1].sum()
        return [float(value) * self.level.mean for value in shares / typical]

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
        uses_a_new_term = ((mean_row > 0) & (shape == 0) & (self.moment == 0)).any()  # which may explain any time
        if not uses_a_new_term and not 1 / OUTLIER_FACTOR < level * mean_row @ shape < OUTLIER_FACTOR:
            if self.doubted_steps + 1 < level_half_life:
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
