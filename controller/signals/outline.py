"""Fits `Timings` to a loop that reports only how long its phases take. `model/outline.py` predicts from them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from controller.model.outline import Timings
from controller.model.pipeline import AHEAD_SHARE
from controller.observation import Observation
from controller.policy import Estimation
from controller.signals.average import Average
from controller.signals.costs import DECODE_SHARES, TRAIN_SHARES
from controller.signals.online_fit import OnlineFit

HIDDEN_SHARE = 0.7
"""Samplers that hide behind something slower are taken to need this share of its time, until they show."""


def _unfitted(shares: tuple[float, ...]) -> OnlineFit:
    """A phase has a fixed time, and one that grows with the batch. Another batch size corrects the guess at them."""
    fixed, *growing = shares
    return OnlineFit((fixed, sum(growing)))


@dataclass(frozen=True)
class OutlineSignals:
    training: OnlineFit = field(default_factory=lambda: _unfitted(TRAIN_SHARES))
    rest: OnlineFit = field(default_factory=lambda: _unfitted(DECODE_SHARES))
    """In a loop that takes turns, all of a step that isn't training."""
    sampling_group_s: Average = field(default_factory=Average)
    delay_s: Average = field(default_factory=Average)
    fixed_s: Average = field(default_factory=Average)
    group_s: Average = field(default_factory=Average)
    """These two replace the fits in a loop that takes turns and knows its fixed time."""
    log_batch: Average = field(default_factory=Average)
    """The log of the batch sizes at which steps were timed."""

    def observe(self, observation: Observation, settings: Estimation) -> "OutlineSignals":
        if not observation.outline or observation.moved or not 0 < observation.interval_s < 1e9:
            return self
        step = observation.step
        groups = observation.batch.groups
        trainer_s = observation.trainer.train_s + observation.trainer.publish_s
        # A step gives one rough reading, so a level that followed it closely would hide what a new batch size shows.
        half_life = settings.max_age_steps / 2
        half_lives = half_life, settings.shape_half_life_steps

        def fitted(fit: OnlineFit, size: float, seconds: float) -> OnlineFit:
            return fit.add(np.array([[1.0, size]]), np.array([seconds]), np.ones(1), step, half_lives)

        signals = replace(
            self,
            training=fitted(self.training, groups / observation.trainer_ranks, trainer_s),
            log_batch=self.log_batch.add(math.log(groups), step, settings.shape_half_life_steps),
        )
        if observation.outline.overlapped:
            return signals._with_samplers(observation, trainer_s, settings.half_life_steps)
        fixed_s = self.fixed_s.add(observation.outline.fixed_s, step, half_life)
        if fixed_s.samples:
            group_s = max(observation.interval_s - fixed_s.mean, 0.0) / groups
            signals = replace(signals, fixed_s=fixed_s, group_s=self.group_s.add(group_s, step, half_life))
        return replace(signals, rest=fitted(self.rest, groups, observation.interval_s - trainer_s))

    def estimate(self, overlapped: bool) -> Timings:
        if self.fixed_s.samples:
            return Timings((self.fixed_s.mean, 0.0), (0.0, self.group_s.mean), overlapped)
        sampling_s = (self.delay_s.mean, self.sampling_group_s.mean) if overlapped else _terms(self.rest)
        return Timings(_terms(self.training), sampling_s, overlapped)

    def _with_samplers(self, observation: Observation, trainer_s: float, half_life: float) -> "OutlineSignals":
        """Only what the trainer waits for can be measured. Of the rest, a step shows just that it took less."""
        assert observation.outline
        step_s = observation.interval_s
        sample_s = observation.outline.sample_s
        lag = observation.batch.staleness_mean
        trainer_waits = trainer_s < (1 - AHEAD_SHARE) * step_s
        at_limit = round(lag) >= observation.knobs.max_staleness
        samplers = max(1, observation.limits.slots - observation.trainer_ranks)
        samplers_per_group = samplers / observation.batch.groups

        def updated(average: Average, at_most: float, exact: bool, guess: float) -> Average:
            if exact:
                return average.add(at_most, observation.step, half_life)
            if not average.samples or average.mean > at_most:
                return average.add(guess, observation.step, half_life)
            return average

        most_group_s = (sample_s or step_s) * samplers_per_group
        is_exact = sample_s is not None or (trainer_waits and not at_limit)
        group_s = updated(self.sampling_group_s, most_group_s, is_exact, guess=HIDDEN_SHARE * most_group_s)
        most_delay_s = max(0.0, (lag + 1) * step_s - trainer_s - group_s.mean / samplers_per_group)
        delay_s = updated(self.delay_s, most_delay_s, trainer_waits, guess=max(0.0, most_delay_s - step_s))
        return replace(self, sampling_group_s=group_s, delay_s=delay_s)


def _terms(fit: OnlineFit) -> tuple[float, float]:
    if fit.shape is None:
        return 0.0, 0.0
    fixed_s, group_s = fit.coefficients
    return fixed_s, group_s
