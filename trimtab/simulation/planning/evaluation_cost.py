"""Predicts the time that scoring the held-out sets adds to a run."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from controller.model.fitting import Array
from controller.model.pipeline import Prediction, Settings
from controller.signals.estimates import Estimates


class Evaluations(NamedTuple):
    prompts: int
    samples: int
    every_steps: int
    overlap: bool


@dataclass(frozen=True, kw_only=True)
class EstimatesWithEvaluations(Estimates):
    """Each step bears its share of the evaluations, so the plan sees that many small steps pay for more of them."""

    evaluations: Evaluations
    target_progress: float

    def predict(self, slots: int, settings: Settings) -> Prediction:
        prediction = super().predict(slots, settings)
        samplers = np.where(settings.trainers < slots, slots - settings.trainers, slots)
        work_s, pause_s = self._seconds(samplers, settings.concurrency)
        a_step = 1 / self.evaluations.every_steps
        sampler_s = prediction.sampler_s + a_step * work_s
        if self.evaluations.overlap:  # it costs a step only what the samplers can't spare
            added_s = np.clip(sampler_s - prediction.step_s, 0, a_step * work_s)
        else:
            added_s = a_step * pause_s
        steps = self.target_progress / self.learning.progress(settings.batch_groups, prediction.lag)
        one_more_s = pause_s / steps  # both the first weights and the last are scored
        return replace(prediction, step_s=prediction.step_s + added_s + one_more_s, sampler_s=sampler_s)

    def _seconds(self, samplers: Array, concurrency: Array) -> tuple[Array, Array]:
        """The samplers' time for one evaluation's tokens, and the time until its longest response has ended."""
        costs = self.costs
        work = self.work
        prompts = self.evaluations.prompts
        rollouts = prompts * self.evaluations.samples
        running = np.minimum(concurrency, max(1, costs.kv_capacity_tokens / work.context_tokens))
        token_s = costs.latency(running, running * work.context_tokens) / running
        prefill_s = prompts * work.prompt_tokens * costs.prefill_token_s
        work_s = (rollouts * work.lengths.mean * token_s + prefill_s) / samplers
        longest = work.lengths.slowest_of(np.array([max(1, rollouts / work.group_size)]), np.array([0.5]))[0, 0]
        return work_s, np.maximum(work_s, longest * costs.latency(1.0, work.prompt_tokens + longest / 2))
