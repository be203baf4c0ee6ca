"""Estimates the gradient noise scale, and how lag adds to it by lowering the effective sample size (ESS)."""

from dataclasses import dataclass, field, replace

import numpy as np

from controller.model.fitting import Array, solve_nonnegative
from controller.observation import Observation
from controller.policy import Estimation
from controller.signals.average import Average

LOWEST_ESS = 0.01
MAX_STRETCH = 3.0
ON_POLICY_WEIGHT = 0.01
"""The weight of an assumed ESS of 1 at lag 0. With it, a run that sees only one lag blames a poor ESS on the lag."""


@dataclass(frozen=True)
class LearningSignals:
    signal: Average = field(default_factory=Average)
    variance: Average = field(default_factory=Average)
    lag_inflation: Average = field(default_factory=Average)
    """The factor by which lag had inflated the noise when it was measured."""
    ess: Average = field(default_factory=Average)
    sequence_ess: Average = field(default_factory=Average)
    token_lag_share: Average = field(default_factory=Average)
    """The mean lag of tokens divided by the mean staleness of groups, which is that of each group's oldest token."""
    gram: Array = field(default_factory=lambda: np.zeros((3, 3)))
    moment: Array = field(default_factory=lambda: np.zeros(3))
    inverse_ess: tuple[float, float, float] = (1.0, 0.0, 0.0)
    """`1 / ESS` as a polynomial in lag times learning-rate scale. The constant is the mismatch left at lag 0."""

    def observe(self, seen: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        signals = self._with_ess(seen, settings, rate_scale)
        trainer, step, groups = seen.trainer, seen.step, seen.batch.groups
        ess = trainer.ess if trainer.ess is not None and LOWEST_ESS <= trainer.ess <= 1.001 else None
        sequence_ess = self.sequence_ess.add(trainer.sequence_ess, step, settings.half_life_steps)
        signals = replace(signals, ess=self.ess.add(ess, step, settings.half_life_steps), sequence_ess=sequence_ess)
        signal, variance = trainer.noise_signal, trainer.noise_variance
        if signal is None or variance is None or not (0 < variance < 1e100 and abs(signal) < 1e100):
            return signals
        # A batch far below the noise scale measures it poorly, so average over more steps.
        half_life = settings.noise_half_life_steps * min(max((self.noise_groups(groups) or 0) / groups, 1), MAX_STRETCH)
        inflation = max(1.0, 1 / (ess * signals.inverse_ess[0])) if ess else None
        return replace(
            signals,
            signal=self.signal.add(self.signal.tamed(signal, self.variance.mean / groups), step, half_life, groups),
            variance=self.variance.add(self.variance.tamed(variance), step, half_life, groups),
            lag_inflation=self.lag_inflation.add(inflation, step, half_life, groups),
        )

    def _with_ess(self, seen: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        readings = seen.trainer.ess_by_lag.items()
        points = [(lag, tokens, ess) for lag, (tokens, ess) in readings if tokens > 0 and LOWEST_ESS <= ess <= 1.001]
        if not points:
            return self
        lags, tokens, ess = np.array(points, dtype=float).T
        weights = tokens / tokens.sum()
        rows = (lags[:, None] * rate_scale) ** np.arange(3) * ess[:, None]
        kept = 0.5 ** (1 / settings.noise_half_life_steps)
        gram, moment = self.gram * kept + (rows.T * weights) @ rows, self.moment * kept + weights @ rows
        anchor = np.array([ON_POLICY_WEIGHT, 0, 0])
        floor, linear, square = map(float, solve_nonnegative(gram + np.diag(anchor), moment + anchor))
        staleness = seen.batch.staleness_mean
        share = min(1.0, float(weights @ lags) / staleness) if staleness > 0 else None
        return replace(
            self,
            token_lag_share=self.token_lag_share.add(share, seen.step, settings.noise_half_life_steps),
            gram=gram,
            moment=moment,
            inverse_ess=(max(floor, 0.5), linear, square),
        )

    def measured_noise_groups(self, batch_groups: int) -> float | None:
        """The noise scale, `tr(Sigma) / |G|^2`.

        When the gradient is too faint to measure, the result is only a lower bound, and is at least the batch size.
        """
        if self.signal.samples < 2:
            return None
        error = self.signal.standard_error
        if self.signal.mean > error:
            return self.variance.mean / self.signal.mean
        return max(float(batch_groups), self.variance.mean / error if error else 0)

    def noise_groups(self, batch_groups: int) -> float | None:
        """The noise scale with the effect of the current lag removed, so that the planner doesn't count lag twice."""
        measured = self.measured_noise_groups(batch_groups)
        return None if measured is None else measured / self.lag_inflation.otherwise(1.0)

    def expected_ess(self, drift: float) -> float:
        linear, square = self.lag_variance()
        return 1 / (self.inverse_ess[0] * (1 + drift * (linear + square * drift)))

    def lag_variance(self) -> tuple[float, float]:
        (floor, linear, square), share = self.inverse_ess, self.token_lag_share.otherwise(1.0)
        return linear * share / floor, square * share**2 / floor
