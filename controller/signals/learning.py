"""Estimates the gradient noise scale, and how lag adds to it by lowering the effective sample size (ESS)."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from controller.model.fitting import Array, solve_nonnegative
from controller.model.goodput import unclipped_share
from controller.observation import Observation
from controller.policy import Estimation
from controller.signals.average import Average

LOWEST_ESS = 0.01
DIMENSIONS = 6
"""Until readings show how much they vary, the gradient's noise is taken to lie in so few directions."""
YOUNG_SHARE = 0.5
"""The noise changes fastest early in a run, so its half-life is at most this share of the steps so far."""
ESS_TERMS = 3
"""`1 / ESS` is fitted as a constant, a linear and a square term."""
ON_POLICY_WEIGHT = 0.01
"""The weight of an assumed ESS of 1 at lag 0. With it, a run that sees only one lag blames a poor ESS on the lag."""


class Noise(NamedTuple):
    """A gradient noise scale in groups, and the ends of its interval."""

    groups: float
    low: float
    high: float

    @property
    def is_lower_bound(self) -> bool:
        """Whether the gradient was too faint to be told from zero. `groups` is then the interval's lower end."""
        return self.high == math.inf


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
    gram: Array = field(default_factory=lambda: np.zeros((ESS_TERMS, ESS_TERMS)))
    moment: Array = field(default_factory=lambda: np.zeros(ESS_TERMS))
    inverse_ess: tuple[float, float, float] = (1.0, 0.0, 0.0)
    """`1 / ESS` as a polynomial in lag times learning-rate scale. The constant is the mismatch left at lag 0."""
    clip_loss: Average = field(default_factory=Average)
    """The logarithm of the factor by which clipping has cut a stale step's progress, for each unit of its drift."""

    @property
    def clip_cost(self) -> float:
        return self.clip_loss.mean_or(0.0)

    def observe(self, observation: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        trainer = observation.trainer
        step = observation.step
        signals = self._with_ess_by_lag(observation, settings, rate_scale)
        signals = signals._with_clipping(observation, settings, rate_scale)
        signals = replace(
            signals,
            ess=self.ess.add(_plausible_ess(trainer.ess), step, settings.half_life_steps),
            sequence_ess=self.sequence_ess.add(trainer.sequence_ess, step, settings.half_life_steps),
        )
        if not observation.taught:  # a KL term still has a gradient, but its noise is not the task's
            return signals
        groups = observation.loss_groups
        stretch = max((self.noise_groups() or 0) / groups, 1)  # a batch far below the noise scale measures it poorly
        half_life = min(settings.noise_half_life_steps * stretch, max(step, 1) * YOUNG_SHARE)
        return signals.with_noise(trainer.noise_signal, trainer.noise_variance, trainer.ess, groups, step, half_life)

    def with_noise(
        self,
        signal: float | None,
        variance: float | None,
        ess: float | None,
        groups: int,
        step: int,
        half_life_steps: float,
    ) -> "LearningSignals":
        """Add one step's reading of the gradient noise. A missing or implausible reading is skipped."""
        if signal is None or variance is None:
            return self
        if not (0 < variance < 1e100 and abs(signal) < 1e100):
            return self
        ess = _plausible_ess(ess)
        inflation = max(1.0, 1 / (ess * self.inverse_ess[0])) if ess else None
        signal = self.signal.clipped(signal, self.variance.mean / groups)
        variance = self.variance.clipped(variance)
        return replace(
            self,
            signal=self.signal.add(signal, step, half_life_steps, groups),
            variance=self.variance.add(variance, step, half_life_steps, groups),
            lag_inflation=self.lag_inflation.add(inflation, step, half_life_steps, groups),
        )

    def _with_clipping(self, observation: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        masked = observation.trainer.masked_share
        drift = observation.batch.staleness_mean * rate_scale
        if masked is None or not 0 <= masked <= 1 or not drift > 0 or not observation.taught:
            return self
        lost = -math.log(unclipped_share(masked))
        half_life = settings.drift_half_life_steps
        return replace(self, clip_loss=self.clip_loss.add(lost / drift, observation.step, half_life, weight=drift))

    def _with_ess_by_lag(self, observation: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        """Refit `inverse_ess`, by relative error."""
        readings = observation.trainer.ess_by_lag.items()
        points = [(lag, tokens, ess) for lag, (tokens, ess) in readings if tokens > 0 and _plausible_ess(ess)]
        if not points:
            return self
        lags, tokens, ess = np.array(points, dtype=float).T
        weights = tokens / tokens.sum()
        rows = (lags[:, None] * rate_scale) ** np.arange(ESS_TERMS) * ess[:, None]
        kept = 0.5 ** (1 / settings.noise_half_life_steps)
        gram = self.gram * kept + (rows.T * weights) @ rows
        moment = self.moment * kept + weights @ rows
        anchor = np.array([ON_POLICY_WEIGHT, 0, 0])
        floor, linear, square = map(float, solve_nonnegative(gram + np.diag(anchor), moment + anchor))
        staleness = observation.batch.staleness_mean
        share = min(1.0, float(weights @ lags) / staleness) if staleness > 0 else None
        return replace(
            self,
            token_lag_share=self.token_lag_share.add(share, observation.step, settings.noise_half_life_steps),
            gram=gram,
            moment=moment,
            inverse_ess=(max(floor, 1.0), linear, square),
        )

    def measured_noise(self) -> Noise | None:
        """The noise scale, `tr(Sigma) / |G|^2`, with its interval."""
        if not self.signal.samples:
            return None
        signal = max(self.signal.mean, 0)
        variance = self.variance.mean
        batch_variance = variance * self.signal.effective_samples / self.signal.weight  # the weights are batch sizes
        margin = self.signal.margin(4 * batch_variance * (batch_variance + signal) / DIMENSIONS)
        variance_error = self.variance.margin(2 * variance**2 / DIMENSIONS) / variance
        if signal <= margin:
            low = variance / (signal + margin) / math.hypot(1, variance_error)
            return Noise(low, low, math.inf)
        signal_error = margin / signal
        # A reading that overstates the variance understates the signal by as much, so their errors add up.
        shared = 2 * variance_error**2 * batch_variance / signal
        error = math.sqrt(signal_error**2 + variance_error**2 + shared)
        groups = variance / signal
        return Noise(groups, low=groups / (1 + error), high=groups * max(1 + error, 1 / (1 - signal_error)))

    def noise(self) -> Noise | None:
        """The noise scale with the effect of the current lag removed, so that the planner doesn't count lag twice."""
        measured = self.measured_noise()
        if measured is None:
            return None
        inflation = self.lag_inflation.mean_or(1.0)
        return Noise(*(groups / inflation for groups in measured))

    def noise_groups(self) -> float | None:
        """That noise scale as one number, which may be only a lower bound."""
        noise = self.noise()
        return noise.groups if noise else None

    def central_noise_groups(self) -> float | None:
        """The noise scale for a fit that needs a best guess, where `noise_groups` errs low to be safe.

        The two differ only for a faint signal, which is here raised to its standard error. It needs two readings.
        """
        signal = max(self.signal.mean, self.signal.standard_error)
        if not 0 < signal < math.inf:
            return None
        return self.variance.mean / signal / self.lag_inflation.mean_or(1.0)

    def expected_ess(self, drift: float) -> float:
        linear, square = self.lag_variance()
        return 1 / (self.inverse_ess[0] * (1 + drift * (linear + square * drift)))

    def lag_variance(self) -> tuple[float, float]:
        floor, linear, square = self.inverse_ess
        share = self.token_lag_share.mean_or(1.0)
        return linear * share / floor, square * share**2 / floor


def _plausible_ess(ess: float | None) -> float | None:
    return ess if ess is not None and LOWEST_ESS <= ess <= 1.001 else None
