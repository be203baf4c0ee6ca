"""Fits a scenario's phases to the workload that a run recorded."""

import math
from collections.abc import Callable

import numpy as np

from trimtab.records.step_record import StepRecord
from trimtab.simulation.calibration.learning import ess_decay, noise_groups, progress_of
from trimtab.simulation.lognormal import capped_moment, lognormal_lengths

MAX_PHASES = 6
GROUPS_A_PHASE = 200
STEPS_A_PHASE = 20


def response_cap(steps: list[StepRecord], max_tokens: int) -> int:
    """A task may limit its responses to less than `max_tokens`. The lognormal fits only if it is capped there too."""
    tops = [max(group) for step in steps for group in step.response_tokens]
    longest = max(tops)
    if steps[0].turns_mean:  # observations count toward max_tokens too, so it must stay as it is
        return max_tokens
    at_the_longest = [top for top in tops if top >= 0.95 * longest]
    groups = sum(step.groups for step in steps)
    return longest if len(at_the_longest) > max(4, 0.02 * groups) else max_tokens


def fit_phases(steps: list[StepRecord], cap: int, notes: list[str]) -> tuple[list[dict[str, float]], float]:
    """Returns the phases, and the run's total progress under those phases."""
    groups = sum(step.groups for step in steps)
    count = max(1, min(MAX_PHASES, groups // GROUPS_A_PHASE, len(steps) // STEPS_A_PHASE))
    parts = [steps[len(steps) * index // count : len(steps) * (index + 1) // count] for index in range(count)]
    decay = ess_decay(steps)
    overall_noise = noise_groups(steps)
    if overall_noise is None:
        notes.append("the run measured no gradient noise, so the noise scale is assumed to equal its batch")
    notes.append("bias_per_lag can't be measured from a run, so it is left at 0")
    phases = []
    progress = 0.0
    for part in parts:
        noise = noise_groups(part) or overall_noise or float(part[0].batch_groups)
        made = progress_of(part, noise)
        skipped = sum(step.skipped_groups for step in part) / sum(step.groups for step in part)
        phases.append(
            {
                "at": progress + made / 2,
                "prompt_tokens": max(1.0, float(np.mean([step.prompt_tokens_mean for step in part]))),
                **fit_lengths(np.array([group for step in part for group in step.response_tokens], dtype=float), cap),
                "noise_scale_groups": noise,
                "zero_advantage_share": min(skipped, 0.99),
                "ess_decay_per_lag": decay,
            }
        )
        progress += made
    phases = [phase | {"at": phase["at"] / progress} for phase in phases]
    rounded = [{key: float(f"{value:.4g}") for key, value in phase.items()} for phase in phases]
    return rounded, float(f"{progress:.4g}")


def fit_lengths(lengths: np.ndarray, cap: int) -> dict[str, float]:
    """Fits a capped lognormal to what the costs depend on: the mean, mean square and mean group maximum of lengths."""
    mean = min(float(lengths.mean()), cap * 0.999)
    mean_square = float((lengths**2).mean())

    def mu_for(sigma: float) -> float:
        return _solve(lambda mu: capped_moment(1, mu, sigma, cap) - mean, -10, math.log(cap) + 10)

    sigma = _solve(lambda sigma: capped_moment(2, mu_for(sigma), sigma, cap) - mean_square, 0.001, 2)
    uncapped = math.exp(mu_for(sigma) + sigma**2 / 2)
    longest = lengths.max(axis=1).mean()
    size = lengths.shape[1]
    within = _solve(lambda s: lognormal_lengths(uncapped, sigma, s, size, cap).longest.mean() - longest, 0, sigma)
    return {"response_tokens": max(1.0, uncapped), "length_sigma": sigma, "within_group_sigma": within}


def _solve(rising: Callable[[float], float], low: float, high: float) -> float:
    for _ in range(24):
        middle = (low + high) / 2
        if rising(middle) < 0:
            low = middle
        else:
            high = middle
    return low
