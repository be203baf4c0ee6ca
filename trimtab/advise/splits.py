"""Predicts the step time on other splits of the GPUs, with the model that steers a loop which reports its phases."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from controller.model.outline import Timings
from controller.model.pipeline import Settings
from trimtab.advise.timings import Run, Step
from trimtab.config.profile import load_profile

MOST_LISTED = 15
MOST_LATENCY_SHARE = 0.5
"""If the longest response seems to take more of a batch's time, the model is faster than the profile's."""


@dataclass(frozen=True)
class Work:
    """What one batch asks of each role. Training and sampling are in GPU-seconds, and the rest in seconds."""

    training: float
    sampling: float
    trainer_rest_s: float
    sampler_rest_s: float
    """The time that more GPUs don't shorten."""
    paused_s: float
    latency_s: float = 0.0
    """The time of the longest response, which more GPUs don't shorten either. It rests on a guess."""
    cautious_below: int = 0
    """With fewer samplers than this, that guess isn't counted on, and its time grows as the rest of sampling does."""

    def step_s(self, trainers: int, samplers: int) -> float:
        """The step time if the samplers work one batch ahead of the trainer."""
        sampling = self.sampling + self.sampler_rest_s * samplers + self.latency_s * max(samplers, self.cautious_below)
        timings = Timings((self.trainer_rest_s, self.training), (0.0, sampling), overlapped=True)
        settings = Settings(*np.array([[trainers], [1], [1], [1], [0]]))
        return float(timings.predict(trainers + samplers, settings).step_s[0]) + self.paused_s

    def best_trainers(self, gpus: int) -> int:
        """One role's time falls as the other's rises, so the best split is where they cross."""
        low, high = 1, gpus - 1
        while low < high:
            middle = (low + high) // 2
            if self.step_s(middle + 1, gpus - middle - 1) < self.step_s(middle, gpus - middle):
                low = middle + 1
            else:
                high = middle
        return low


def work_when_separate(step: Step, trainers: int, samplers: int) -> Work | None:
    """From a run whose samplers have GPUs of their own. It is None if the log doesn't show how long they take."""
    work_s = step.sampler_work_s
    if not work_s:
        return None
    rest_s = min(work_s, step.batch_off_gpu_s or step.waiting_s - step.sampling)
    latency_s = 0.0
    if step.longest_tokens and (step.batch_s or step.takes_turns):  # such a batch waits for its longest response
        latency_s = min(step.longest_tokens * _least_token_s(), MOST_LATENCY_SHARE * (work_s - rest_s))
    sampling = samplers * (work_s - rest_s - latency_s)
    return Work(trainers * step.training, sampling, _trainer_rest_s(step), rest_s, step.paused_s, latency_s)


def work_when_shared(step: Step, gpus: int) -> Work:
    """From a synchronous run. On GPUs of their own the engines would stay full, and nothing would be offloaded."""
    sampling = gpus * step.sampling * (step.seat_share or 0.0)
    rest_s = max(0.0, _trainer_rest_s(step) - (step.offload_s or 0.0))
    return Work(gpus * step.training, sampling, rest_s, step.waiting_s - step.sampling, step.paused_s)


def predicted_splits(run: Run, step: Step) -> list[dict[str, float]]:
    """The splits of the job's GPUs, and for an asynchronous job also its own with one more GPU in either role."""
    trainers, samplers = run.trainers or 0, run.samplers or 0
    gpus = trainers + samplers
    work = None
    splits = set()
    if run.mode == "asynchronous" and trainers and samplers:
        work = work_when_separate(step, trainers, samplers)
        splits = {(trainers, samplers), (trainers + 1, samplers), (trainers, samplers + 1)}
    elif run.mode == "synchronous" and step.seat_share and gpus > 1:
        work = work_when_shared(step, gpus)
    if not work:
        return []
    counts = {work.best_trainers(gpus), *np.linspace(1, gpus - 1, MOST_LISTED).round().astype(int).tolist()}
    splits |= {(count, gpus - count) for count in counts}
    ordered = sorted(splits, key=lambda split: (sum(split), split))
    return [{"trainers": split[0], "samplers": split[1], "step_s": work.step_s(*split)} for split in ordered]


def _trainer_rest_s(step: Step) -> float:
    return max(0.0, step.trainer_work_s - step.training)


@cache
def _least_token_s() -> float:
    """The time of a decode step however few sequences it has. No log shows it, so it is that of a usual model."""
    return load_profile("h100-qwen3-8b").costs().latency.base_s
