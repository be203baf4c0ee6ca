"""Predicts the step time and the lag of a loop that reports only how long its phases take.

A loop that takes turns has `step = training + rest`. One that overlaps its roles goes at the pace of the slowest of
three things: the trainer, the samplers, and the staleness limit, which lets only `limit + 1` batches be under way.
`signals/outline.py` fits the timings; `pipeline.py` is the full model, for a run whose engines give readings.
"""

from dataclasses import dataclass

import numpy as np

from controller.model.pipeline import Prediction, Settings


@dataclass(frozen=True)
class Timings:
    training_s: tuple[float, float]
    """A step's fixed time, and the time of one group on one slot. Both include the weight sync."""
    sampling_s: tuple[float, float]
    """The same for sampling. With overlap, the fixed time only delays a batch, and other batches go on meanwhile."""
    overlapped: bool

    def predict(self, slots: int, settings: Settings) -> Prediction:
        batch = settings.batch_groups
        limit = settings.max_staleness
        train_fixed_s, train_group_s = self.training_s
        sample_fixed_s, sample_group_s = self.sampling_s
        trainer_s = train_fixed_s + train_group_s * batch / settings.trainers
        sampler_s = sample_group_s * batch / np.maximum(slots - settings.trainers, 1)
        round_s = np.maximum(sample_fixed_s + sampler_s + trainer_s, 1e-9)
        zeros = np.zeros(len(settings.trainers))
        if not self.overlapped:
            return Prediction(
                round_s, trainer_s, round_s - trainer_s, token_s=zeros, lag=zeros, scoring_s=zeros, environment_s=zeros
            )
        step_s = np.maximum(np.maximum(trainer_s, sampler_s), round_s / (limit + 1))
        # Samplers that are faster than the trainer run ahead until the limit stops them.
        lag = np.where(trainer_s > sampler_s, limit, np.clip(round_s / step_s - 1, 0, limit))
        return Prediction(step_s, trainer_s, sampler_s, token_s=zeros, lag=lag, scoring_s=zeros, environment_s=zeros)
