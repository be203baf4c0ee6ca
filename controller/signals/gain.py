"""Turns the measured gain into a curve: what a step would gain at any learning rate.

A step at the multiple `s` of the job's rate gains `slope * s - cost * s^2`. The first term is what the steps' direction
earns. The second is what their size costs, and comes from the trainer's `drift_loss`: the part of the gain that is not
linear in the distance moved. It is charged whatever its sign, since a step that leaves the linear range goes where the
gradient didn't look. Momentum carries the weights on the same way, so one step's loss is charged `LASTING` times.

Both terms are free of the rate, so readings at several rates can be averaged. The best rate is `slope / (2 cost)`.
There, one step's own loss is a `LASTING`th of its net gain.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from controller.observation import Observation
from controller.signals.average import Average
from controller.signals.drift import Travel, kept_after_a_rise

LASTING = 3.5
"""It was fitted to sweeps of the rate on the numpy learners."""
BEYOND_SURE = 1.5
"""The lowest rate that two 80% intervals allow is very cautious, so it may go this far toward the likely one."""
MEMORY_SHARE = 0.15
"""The readings' half-life is this share of the steps so far, as a run changes more slowly the older it is."""


class BestRate(NamedTuple):
    """The ends of an interval for the best multiple of the job's rate. They are 0 and infinity if nothing is known."""

    low: float = 0.0
    high: float = math.inf


@dataclass(frozen=True)
class GainCurve:
    gain: Average = field(default_factory=Average)
    """A step's net gain, divided by its rate."""
    gain_variance: Average = field(default_factory=Average)
    """The variance of one reading of that, by the trainer's own standard errors."""
    loss: Average = field(default_factory=Average)
    """One step's drift loss, divided by the square of its rate."""
    rate: Average = field(default_factory=Average)
    taught_share: Average = field(default_factory=Average)
    """The share of the groups that had a gradient in those steps."""

    def observe(self, observation: Observation, travel: Travel | None) -> "GainCurve":
        """`travel` is None if the drift of the step's tokens can't be told from rounding."""
        trainer = observation.trainer
        if travel is None or trainer.drift_loss is None:
            return self

        groups = max(observation.batch.groups, 1)
        kept = kept_after_a_rise(self.rate.mean_or(travel.rate), travel.rate)

        def added(average: Average, value: float) -> Average:
            half_life = 1 + MEMORY_SHARE * observation.step
            return average.faded(kept).add(average.clipped(value), observation.step, half_life, groups)

        curve = replace(self, loss=added(self.loss, trainer.drift_loss * travel.own_share / travel.squared_distance))
        if trainer.reward_gain is None or not trainer.reward_gain_error:
            return curve
        error = trainer.reward_gain_error / travel.rate
        return replace(
            curve,
            gain=added(self.gain, trainer.reward_gain / travel.rate),
            gain_variance=added(self.gain_variance, error * error),
            rate=added(self.rate, travel.rate),
            taught_share=added(self.taught_share, (trainer.taught_groups or groups) / groups),
        )

    def gain_at(self, scale: float) -> float:
        cost = LASTING * abs(self.loss.mean)
        return scale * (self.gain.mean + cost * (self.rate.mean - scale))

    def best_rate(self, taught_share: float) -> BestRate:
        """`taught_share` is the share of groups with a gradient now. If it has just fallen, so has the gain."""
        if not self._is_known:
            return BestRate()
        gain_margin = self.gain.margin(self.gain_variance.mean)
        least_gain = self.gain.mean - gain_margin
        most_gain = self.gain.mean + gain_margin
        least_loss = abs(self.loss.mean) - self._loss_margin
        most_loss = abs(self.loss.mean) + self._loss_margin
        if most_gain <= 0:  # a further fall needs readings at the lower rate, as one run of bad luck can look like this
            return BestRate(high=self._peak(0.0, most_loss))
        sure = self._peak(least_gain, most_loss) if least_gain > 0 else 0.0
        likely = self._peak(self.gain.mean, abs(self.loss.mean))
        low = min(likely, BEYOND_SURE * sure)
        high = self._peak(most_gain, least_loss)
        return BestRate(low * min(taught_share / self.taught_share.mean, 1.0), high)

    def headroom(self, scale: float) -> float:
        """How many times higher than `scale` the rate could go before the gradient's noise made a step gain less.

        It is at least `LASTING`, as the best rate lies that far below. Noise only ever loses reward, so it has no part
        in a drift loss below zero, or in steps whose drift is too small to see.
        """
        if not (self.gain.samples and self.loss.samples):
            return math.inf
        best = self._peak(self.gain.mean, self.loss.mean) if self.gain.mean > 0 else 0.0
        return max(best / scale, LASTING)

    @property
    def _is_known(self) -> bool:
        return bool(self.gain.samples and self.gain_variance.samples and self.loss.samples and self._loss_margin)

    @property
    def _loss_margin(self) -> float:
        return self.loss.margin(self.loss.mean**2)

    def _peak(self, gain: float, loss: float) -> float:
        return (self.rate.mean + gain / (LASTING * loss)) / 2 if loss > 0 else math.inf
