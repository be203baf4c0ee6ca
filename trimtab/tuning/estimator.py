"""Estimates a real run's goodput by the formula, and gives the scenario that stands for the run in simulations."""

from collections.abc import Sequence

from trimtab.records.step_record import StepRecord
from trimtab.simulation.calibration.learning import progress_of
from trimtab.simulation.scenario import Scenario

BIAS_PER_LAG = 0.01
"""The progress lost for each step of lag, beyond what ESS shows. No single run can measure this bias, but without a
charge for it tuning would always push staleness to its ceiling."""
NO_GOODPUT = 1e-6
"""The score of a run that trained nothing. It is not 0, because scores are compared by their ratio."""


def goodput(steps: Sequence[StepRecord], noise_groups: float) -> float:
    """In noise-free steps a second. Steps that trained nothing are left out, or a solved task would look fast."""
    trained = [step for step in steps if step.groups_with_gradient]
    if not trained:
        return NO_GOODPUT
    seconds = steps[-1].time_s - sum(step.interval_s for step in steps if not step.groups_with_gradient)
    return progress_of(trained, noise_groups, BIAS_PER_LAG) / seconds


def with_bias(scenario: Scenario) -> Scenario:
    phases = [phase.model_copy(update={"bias_per_lag": BIAS_PER_LAG}) for phase in scenario.phase]
    return scenario.model_copy(update={"phase": phases})
