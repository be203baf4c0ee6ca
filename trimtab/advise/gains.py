"""Predicts what a change would do to a step. Each role's throughput is assumed proportional to its GPUs."""

from trimtab.advise.timings import Step

STARVED_SHARE = 0.05
"""A trainer counts as starved of samples when it waits for at least this share of a step."""


def without(step: Step, saved_s: float) -> float | None:
    """The speedup if a step were shorter by `saved_s`. None if that would leave no time at all."""
    left_s = step.step_s - saved_s
    return step.step_s / left_s if left_s > 1e-9 * step.step_s else None


def is_starved(step: Step) -> bool:
    return step.waiting_s >= STARVED_SHARE * step.step_s


def sampler_work_s(step: Step) -> float | None:
    """How long dedicated samplers take over a batch, or None if unknown. They pause for sync and checkpoints."""
    awake_s = step.step_s - step.paused_s
    if step.takes_turns:
        return step.waiting_s  # nothing was sampled ahead, so the trainer's wait is the whole sampling time
    if step.batch_s is not None:
        return min(awake_s, max(step.waiting_s, step.batch_s))
    if step.sampler_idle_share is not None:
        return min(awake_s, max(step.waiting_s, step.step_s * (1 - step.sampler_idle_share)))
    return awake_s if is_starved(step) else None


def trainer_work_s(step: Step) -> float:
    """The part of a step in which the trainer is neither waiting nor paused."""
    return step.step_s - step.waiting_s - step.paused_s


def best_split(
    step: Step, trainer_gpu_s: float, sampler_gpu_s: float, gpus: int, off_gpu_s: float = 0.0
) -> tuple[int, float]:
    """Splits two or more GPUs so that a pipelined step is shortest. Returns the number of trainers and the speedup.

    With `t` trainers a step takes `max(trainer_gpu_s / t + rest, sampler_gpu_s / (gpus - t) + off_gpu_s) + paused`,
    where `rest` is the trainer's work other than training.
    """
    rest_s = max(0.0, trainer_work_s(step) - step.training)
    paused_s = step.paused_s

    def step_s(trainers: int) -> float:
        trainer_s = trainer_gpu_s / trainers + rest_s
        sampler_s = sampler_gpu_s / (gpus - trainers) + off_gpu_s
        return max(trainer_s, sampler_s) + paused_s

    best = min(range(1, gpus), key=step_s)
    return best, step.step_s / step_s(best)
