"""What a run's steps show of its learning: the gradient noise scale, what lag costs in ESS, and the progress made."""

import math
from collections.abc import Sequence

import numpy as np

from controller.model.goodput import Learning
from controller.signals.learning import LearningSignals
from trimtab.records.step_record import StepRecord
from trimtab.simulation.scenario import Scenario

LAG_POWER: float = Scenario.model_fields["ess_lag_power"].default


def noise_groups(steps: Sequence[StepRecord]) -> float | None:
    """The on-policy gradient noise scale, by the controller's estimator. Old steps count as much as new ones."""
    signals = LearningSignals()
    for step in steps:
        signals = signals.with_noise(step.noise_signal, step.noise_variance, step.ess, step.groups, 0, math.inf)
    return signals.central_noise_groups()


def ess_decay(steps: Sequence[StepRecord]) -> float:
    """Fits a scenario's `ess_decay_per_lag`. That is a power law, where the controller's own fit is a quadratic."""
    measured = [(step, step.ess) for step in steps if step.ess]
    on_policy = [step.ess_by_lag[0][1] for step, _ in measured if 0 in step.ess_by_lag]
    floor = float(np.median(on_policy)) if on_policy else 1.0
    rate = steps[0].learning_rate
    drift = sum((step.staleness_mean * step.learning_rate / rate) ** LAG_POWER for step, _ in measured)
    return float(max(0.0, sum(floor / ess - 1 for _, ess in measured) / drift)) if drift else 0.0


def progress_of(steps: Sequence[StepRecord], noise_groups: float, bias_per_lag: float = 0.0) -> float:
    """What the goodput formula gives for these steps together, in noise-free steps."""
    rows = [(step.groups, step.ess or 1, step.staleness_mean) for step in steps]
    groups, ess, lag = np.array(rows, dtype=float).reshape(-1, 3).T
    learning = Learning(noise_groups / ess, start_batch_groups=groups, bias_per_lag=bias_per_lag)
    return float(learning.progress(groups, lag).sum())
