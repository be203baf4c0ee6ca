"""The run's whole gain. It is part of the controller's state, so it goes back with the weights.

It is the sum of the steps' measured gains. A reading is a mean over the last few updates, so it also stands for the
steps just before it that had none. A step whose groups all had equal rewards reads as 0.

That leaves gaps: leaps, which old samples can't describe, and long waits for a reading. Leaps gain or lose the most, so
leaving them out would be wrong. But a large move is what the plain reward shows well, so a gap is bridged by the rise
of the training reward across it. A Kalman filter follows that reward's level, and the measured gains carry it from
step to step, so several batches on each side count. A run without gaps takes nothing from the level.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from controller.observation import Observation
from controller.watchdog.health import LARGEST
from controller.watchdog.score import Rise, Score


@dataclass(frozen=True)
class Bridge:
    gain: float = 0.0
    """What was gained in all the gaps."""
    variance: float = 0.0
    steps: int = 0
    level: float | None = None
    """The expected training reward."""
    level_variance: float = 0.0
    covariance: float = 0.0
    """That of the errors of `gain` and `level`. It fades after a gap, and later batches then leave `gain` alone."""

    def carried(self, gain: Rise) -> "Bridge":
        """Move the level by a measured gain."""
        if self.level is None:
            return self
        return replace(self, level=self.level + gain.size, level_variance=self.level_variance + gain.error**2)

    def across(self, steps: int, reward: float, variance: float) -> "Bridge":
        """Take the first reward after a gap. Nothing else is known of the level there."""
        if self.level is None:
            return Bridge(level=reward, level_variance=variance)
        return Bridge(
            gain=self.gain + reward - self.level,
            variance=self.variance + self.level_variance - 2 * self.covariance + variance,
            steps=self.steps + steps,
            level=reward,
            level_variance=variance,
            covariance=variance,
        )

    def refined(self, reward: float, variance: float) -> "Bridge":
        """Take any other reward."""
        if self.level is None:
            return Bridge(level=reward, level_variance=variance)
        surprise = reward - self.level
        surprise_variance = self.level_variance + variance
        if not surprise_variance:
            return self
        return replace(
            self,
            gain=self.gain + surprise * self.covariance / surprise_variance,
            variance=self.variance - self.covariance**2 / surprise_variance,
            level=self.level + surprise * self.level_variance / surprise_variance,
            level_variance=self.level_variance * variance / surprise_variance,
            covariance=self.covariance * variance / surprise_variance,
        )


@dataclass(frozen=True)
class GainSum:
    total: float = 0.0
    """The measured part, without the gaps."""
    variance: float = 0.0
    steps: int = 0
    """The steps that had a reading."""
    waiting_steps: int = 0
    """The latest steps without one, which the next may stand for."""
    gap_steps: int = 0
    """The steps of a gap that no reward has bridged yet."""
    bridge: Bridge = field(default_factory=Bridge)

    @property
    def whole(self) -> Rise | None:
        """It is None if no step had a reading, or if there is a gap and the run reports no rewards."""
        if not self.steps or (self.gap_steps and self.bridge.level is None):
            return None
        return Rise(self.total + self.bridge.gain, math.sqrt(self.variance + max(self.bridge.variance, 0.0)))

    def observe(self, observation: Observation, reward: Score) -> "GainSum":
        """`reward` is the watchdog's record of the training reward, which has already seen this step."""
        summed = self._with_gain(observation)
        if reward.step != observation.step or not reward.recent:
            return summed
        batch = reward.recent[-1]
        variance = max(reward.spread**2, float(np.var(observation.batch.rewards))) / batch.groups
        if summed.gap_steps:
            return replace(summed, gap_steps=0, bridge=summed.bridge.across(summed.gap_steps, batch.mean, variance))
        return replace(summed, bridge=summed.bridge.refined(batch.mean, variance))

    def _with_gain(self, observation: Observation) -> "GainSum":
        trainer = observation.trainer
        gain = trainer.reward_gain
        error = trainer.reward_gain_error
        steps = self.waiting_steps + 1
        if gain is not None and error is not None and abs(gain) + error < LARGEST:
            gained = Rise(steps * gain, steps * error)
            return replace(
                self,
                total=self.total + gained.size,
                variance=self.variance + gained.error**2,
                steps=self.steps + 1,
                waiting_steps=0,
                bridge=self.bridge.carried(gained),
            )
        has_leapt = trainer.drift_loss is not None
        is_first = not self.steps and self.bridge.level is None
        if not has_leapt and (is_first or trainer.taught_groups == 0):
            return replace(self, waiting_steps=0)
        if has_leapt or steps > observation.knobs.max_staleness:
            return replace(self, waiting_steps=0, gap_steps=self.gap_steps + steps)
        return replace(self, waiting_steps=steps)
