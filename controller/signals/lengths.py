"""Estimates the mean, the tail and the trend of response lengths."""

import math
from dataclasses import dataclass, field

import numpy as np

from controller.knobs import clamp
from controller.model.fitting import Array
from controller.model.workload import Lengths, Workload
from controller.observation import Observation
from controller.policy import Estimation
from controller.signals.average import OUTLIER_FACTOR, Average

TAIL_GROUPS = 2048


@dataclass(frozen=True)
class LengthSignals:
    trained_mean: Average = field(default_factory=Average)
    square_ratio: Average = field(default_factory=Average)
    """The mean squared length divided by the square of the mean length."""
    relative_longest: Array = field(default_factory=lambda: np.zeros(0))
    """Each recent group's longest response, relative to the mean at the time, so it stays valid as lengths drift."""
    generated_tokens: Average = field(default_factory=Average)
    finished_rollouts: Average = field(default_factory=Average)
    prompt_tokens: Average = field(default_factory=Average)
    skipped_share: Average = field(default_factory=Average)
    trend: Average = field(default_factory=Average)
    """The relative growth of the mean per step. It is recorded, but the planner doesn't use it."""

    def observe(self, observation: Observation, settings: Estimation) -> "LengthSignals":
        batch = observation.batch
        step = observation.step
        half_life = settings.half_life_steps
        lengths = np.array(batch.response_tokens, dtype=float)
        if not lengths.size or not (lengths.min() >= 1 and lengths.max() <= observation.limits.max_tokens):
            return self
        mean = float(lengths.mean())
        groups = batch.groups
        trained_mean = self.trained_mean.add(mean, step, half_life, groups)
        square_ratio = float(np.vdot(lengths, lengths)) / lengths.size / mean**2
        generated = sum(reading.sequences for reading in observation.samplers.decode)
        turns = [episode.turns for group in batch.episodes for episode in group]  # engines count each as a rollout
        finished = observation.samplers.finished_rollouts / float(np.mean(turns or [1]))
        relative_longest = lengths.max(axis=1) / trained_mean.mean
        growth = trained_mean.mean / self.trained_mean.mean_or(mean) - 1
        return LengthSignals(
            trained_mean=trained_mean,
            square_ratio=self.square_ratio.add(square_ratio, step, 2 * half_life, groups),
            relative_longest=np.concatenate([self.relative_longest, relative_longest])[-TAIL_GROUPS:],
            generated_tokens=self.generated_tokens.add(generated, step, half_life),
            finished_rollouts=self.finished_rollouts.add(finished, step, half_life),
            prompt_tokens=self.prompt_tokens.add(batch.prompt_tokens_mean, step, half_life, groups),
            skipped_share=self.skipped_share.add(batch.skipped_groups / groups, step, 2 * half_life, groups),
            trend=self.trend.add(growth, step, settings.max_age_steps),
        )

    @property
    def mean(self) -> float:
        """The mean response length, as the geometric mean of two estimates with opposite biases.

        Trained groups are too short while responses grow, because the long ones are still running. Tokens generated per
        finished rollout includes the running ones, but is too long while seats are filling.
        """
        trained = self.trained_mean.mean
        if not (self.finished_rollouts.mean > 0 and self.generated_tokens.mean > 0):
            return trained
        censored = self.generated_tokens.mean / self.finished_rollouts.mean
        return trained * math.sqrt(clamp(censored / trained, 1 / OUTLIER_FACTOR, OUTLIER_FACTOR))

    def estimate(self, group_size: int, max_tokens: int) -> Workload:
        mean = clamp(self.mean, 1, max_tokens)
        longest = np.minimum(np.sort(self.relative_longest) * mean, max_tokens)
        lengths = Lengths(mean, self.square_ratio.mean * mean**2, longest, max_tokens)
        skipped_share = clamp(self.skipped_share.mean, 0, 1)
        return Workload(group_size, max(0.0, self.prompt_tokens.mean), lengths, skipped_share)
