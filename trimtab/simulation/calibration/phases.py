"""Fits a scenario's phases to the workload that a run recorded."""

import math
from collections.abc import Callable

import numpy as np

from controller.judge import recorded_progress
from controller.model.workload import capped_moment, lognormal_lengths
from controller.signals.average import Average
from trimtab.records.step_record import StepRecord
from trimtab.simulation.scenario import Scenario

MAX_PHASES = 6
GROUPS_A_PHASE = 200
STEPS_A_PHASE = 20
LAG_POWER: float = Scenario.model_fields["ess_lag_power"].default


def fit_phases(
    steps: list[StepRecord], longest: int, max_tokens: int, notes: list[str]
) -> tuple[list[dict[str, float]], float, int]:
    """Returns the phases, the run's total progress under those phases, and the cap on response length."""
    groups = sum(step.groups for step in steps)
    count = max(1, min(MAX_PHASES, groups // GROUPS_A_PHASE, len(steps) // STEPS_A_PHASE))
    parts = [steps[len(steps) * index // count : len(steps) * (index + 1) // count] for index in range(count)]
    # A task may limit its responses to less than max_tokens. The lognormal fits only if it is capped there too.
    tops = [max(group) for step in steps for group in step.response_tokens]
    cap = longest if sum(top >= 0.95 * longest for top in tops) > max(4, 0.02 * groups) else max_tokens
    if steps[0].turns_mean:  # observations count toward max_tokens too, so it must stay as it is
        cap = max_tokens
    decay, overall_noise = _ess_decay(steps), noise_groups(steps)
    if overall_noise is None:
        notes.append("the run measured no gradient noise, so the noise scale is assumed to equal its batch")
    notes.append("bias_per_lag can't be measured from a run, so it is left at 0")
    phases, progress = [], 0.0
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
    return rounded, float(f"{progress:.4g}"), cap


def progress_of(steps: list[StepRecord], noise_groups: float, bias_per_lag: float = 0.0) -> float:
    """What the goodput formula gives for these steps together, in noise-free steps."""
    rows = [(step.groups, step.ess or 1, step.staleness_mean) for step in steps]
    groups, ess, lag = np.array(rows, dtype=float).reshape(-1, 3).T
    return float(recorded_progress(groups, ess, noise_groups, lag, bias_per_lag).sum())


def fit_lengths(lengths: np.ndarray, cap: int) -> dict[str, float]:
    """Fits a capped lognormal to what the costs depend on: the mean, mean square and mean group maximum of lengths."""
    mean, mean_square = min(float(lengths.mean()), cap * 0.999), float((lengths**2).mean())

    def mu_for(sigma: float) -> float:
        return _solve(lambda mu: capped_moment(1, mu, sigma, cap) - mean, -10, math.log(cap) + 10)

    sigma = _solve(lambda sigma: capped_moment(2, mu_for(sigma), sigma, cap) - mean_square, 0.001, 2)
    uncapped, longest = math.exp(mu_for(sigma) + sigma**2 / 2), lengths.max(axis=1).mean()
    size = lengths.shape[1]
    within = _solve(lambda s: lognormal_lengths(uncapped, sigma, s, size, cap).longest.mean() - longest, 0, sigma)
    return {"response_tokens": max(1.0, uncapped), "length_sigma": sigma, "within_group_sigma": within}


def _solve(rising: Callable[[float], float], low: float, high: float) -> float:
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < 0 else (low, middle)
    return low


def noise_groups(steps: list[StepRecord]) -> float | None:
    """The on-policy gradient noise scale, in groups. A signal below its standard error is raised to that error."""
    signal, variance = Average(), Average()
    for step in steps:
        if step.noise_variance and step.noise_signal is not None:
            signal = signal.add(step.noise_signal, 0, 1, step.groups)
            variance = variance.add(step.noise_variance * (step.ess or 1), 0, 1, step.groups)
    size = max(signal.mean, signal.standard_error)
    return variance.mean / size if variance.mean > 0 and 0 < size < math.inf else None


def _ess_decay(steps: list[StepRecord]) -> float:
    measured = [(step, step.ess) for step in steps if step.ess]
    on_policy = [step.ess_by_lag[0][1] for step, _ in measured if 0 in step.ess_by_lag]
    floor = float(np.median(on_policy)) if on_policy else 1.0
    rate = steps[0].learning_rate
    drift = sum((step.staleness_mean * step.learning_rate / rate) ** LAG_POWER for step, _ in measured)
    return float(max(0.0, sum(floor / ess - 1 for _, ess in measured) / drift)) if drift else 0.0
