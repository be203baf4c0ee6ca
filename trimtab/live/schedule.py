"""The job's schedule for the learning rate. The controller's scale multiplies what it gives."""

import math

from trimtab.config.job import Train

LEAST_SCALE = 1e-3
"""The first step of a run that ends by the clock has no share of it yet."""


def schedule_scale(settings: Train, steps_done: int, share_done: float | None, share_after_next: float | None) -> float:
    """The next step's share of the full rate. The decay follows the share of the run that is done, not its steps,
    because nobody knows how many steps a run will have while the controller moves the batch size."""
    if steps_done < settings.warmup_steps:
        return (steps_done + 1) / settings.warmup_steps
    ratio = settings.warmup_ratio
    if ratio and (share_done or 0) < ratio:
        return min(1.0, max((share_after_next or 0) / ratio, LEAST_SCALE))
    if settings.schedule == "constant" or not share_done or not steps_done:
        return 1.0
    warm = ratio or min(share_done, 1.0) * settings.warmup_steps / steps_done  # the share that the warm-up took
    along = min((share_done - warm) / (1 - warm), 1.0) if warm < 1 else 1.0
    height = 1 - along if settings.schedule == "linear" else (1 + math.cos(math.pi * along)) / 2
    return settings.final_rate_share + (1 - settings.final_rate_share) * height
