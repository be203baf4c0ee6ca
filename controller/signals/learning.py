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
MAX_STRETCH = 3.0
YOUNG_SHARE = 0.5
"""The noise changes fastest early in a run, so its half-life is at most this share of the steps so far."""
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
    gram: Array = field(default_factory=lambda: np.zeros((3, 3)))
    moment: Array = field(default_factory=lambda: np.zeros(3))
    inverse_ess: tuple[float, float, float] = (1.0, 0.0, 0.0)
    """`1 / ESS` as a polynomial in lag times learning-rate scale. The constant is the mismatch left at lag 0."""
    clip_loss: Average = field(default_factory=Average)
    """The logarithm of the factor by which clipping has cut a stale step's progress, for each unit of its drift."""

    @property
    def clip_cost(self) -> float:
        return self.clip_loss.otherwise(0.0)

    def observe(self, observation: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        signals = self._with_ess(observation, settings, rate_scale)._with_clipping(observation, settings, rate_scale)
        trainer, step, groups = observation.trainer, observation.step, observation.loss_groups
        ess = trainer.ess if trainer.ess is not None and LOWEST_ESS <= trainer.ess <= 1.001 else None
        sequence_ess = self.sequence_ess.add(trainer.sequence_ess, step, settings.half_life_steps)
        signals = replace(signals, ess=self.ess.add(ess, step, settings.half_life_steps), sequence_ess=sequence_ess)
        signal, variance = trainer.noise_signal, trainer.noise_variance
        if not observation.taught:  # a KL term still has a gradient, but its noise is not the task's
            return signals
        if signal is None or variance is None or not (0 < variance < 1e100 and abs(signal) < 1e100):
            return signals
        # A batch far below the noise scale measures it poorly, so average over more steps.
        half_life = settings.noise_half_life_steps * min(max((self.noise_groups() or 0) / groups, 1), MAX_STRETCH)
        half_life = min(half_life, max(step, 1) * YOUNG_SHARE)
        inflation = max(1.0, 1 / (ess * signals.inverse_ess[0])) if ess else None
        return replace(
            signals,
            signal=self.signal.add(self.signal.tamed(signal, self.variance.mean / groups), step, half_life, groups),
            variance=self.variance.add(self.variance.tamed(variance), step, half_life, groups),
            lag_inflation=self.lag_inflation.add(inflation, step, half_life, groups),
        )

    def _with_clipping(self, observation: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        masked, drift = observation.trainer.masked_share, observation.batch.staleness_mean * rate_scale
        if masked is None or not 0 <= masked <= 1 or not drift > 0 or not observation.taught:
            return self
        lost = -math.log(unclipped_share(masked))
        half_life = 4 * settings.drift_half_life_steps
        return replace(self, clip_loss=self.clip_loss.add(lost / drift, observation.step, half_life, weight=drift))

    def _with_ess(self, observation: Observation, settings: Estimation, rate_scale: float) -> "LearningSignals":
        readings = observation.trainer.ess_by_lag.items()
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
        staleness = observation.batch.staleness_mean
        share = min(1.0, float(weights @ lags) / staleness) if staleness > 0 else None
        return replace(
            self,
            token_lag_share=self.token_lag_share.add(share, observation.step, settings.noise_half_life_steps),
            gram=gram,
            moment=moment,
            inverse_ess=(max(floor, 0.5), linear, square),
        )

    def measured_noise(self) -> Noise | None:
        """The noise scale, `tr(Sigma) / |G|^2`, with its interval."""
        if not self.signal.samples:
            return None
        signal, variance = max(self.signal.mean, 0), self.variance.mean
        in_batch = variance * self.signal.effective_samples / self.signal.weight  # the weights are the batch sizes
        margin = self.signal.margin(4 * in_batch * (in_batch + signal) / DIMENSIONS)
        doubt = self.variance.margin(2 * variance**2 / DIMENSIONS) / variance
        if signal <= margin:
            low = variance / (signal + margin) / math.hypot(1, doubt)
            return Noise(low, low, math.inf)
        # A reading that overstates the variance understates the signal by as much, so their errors add up.
        shared = 2 * doubt**2 * in_batch / signal
        groups, relative = variance / signal, math.sqrt((margin / signal) ** 2 + doubt**2 + shared)
        return Noise(groups, groups / (1 + relative), groups * max(1 + relative, 1 / (1 - margin / signal)))

    def noise(self) -> Noise | None:
        """The noise scale with the effect of the current lag removed, so that the planner doesn't count lag twice."""
        measured = self.measured_noise()
        return measured and Noise(*(groups / self.lag_inflation.otherwise(1.0) for groups in measured))

    def measured_noise_groups(self, batch_groups: int = 0) -> float | None:
        """The noise scale as one number, which may be only a lower bound. It doesn't depend on `batch_groups`."""
        return measured.groups if (measured := self.measured_noise()) else None

    def noise_groups(self, batch_groups: int = 0) -> float | None:
        return noise.groups if (noise := self.noise()) else None

    def expected_ess(self, drift: float) -> float:
        linear, square = self.lag_variance()
        return 1 / (self.inverse_ess[0] * (1 + drift * (linear + square * drift)))

    def lag_variance(self) -> tuple[float, float]:
        (floor, linear, square), share = self.inverse_ess, self.token_lag_share.otherwise(1.0)
        return linear * share / floor, square * share**2 / floor
