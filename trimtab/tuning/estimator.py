"""Scores a real run. The score uses no policy setting, so a policy can't raise its score by changing the measure."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from controller.policy import Policy
from trimtab.run_folder import read_run
from trimtab.simulation.calibrate_phases import Step
from trimtab.simulation.calibrate_run import scenario_of_run
from trimtab.simulation.scenario import Scenario
from trimtab.simulation.simulate import simulate

BIAS_PER_LAG = 0.01
"""The progress lost for each step of lag, beyond what ESS shows. No run can measure this bias, but without a charge
for it tuning would always push staleness to its ceiling."""
REFERENCE_SEEDS = range(3)


def progress(step: Step, noise_groups: float) -> float:
    """A step's progress, in noise-free steps. It depends on the number of groups, so batch sizes compare fairly."""
    groups: int = step["groups"]
    return groups / (groups + noise_groups / (step["ess"] or 1)) / (1 + BIAS_PER_LAG * step["staleness_mean"])


def goodput(steps: Sequence[Step], noise_groups: float) -> float:
    return sum(progress(step, noise_groups) for step in steps) / steps[-1]["time_s"]


def workload_of(folder: Path) -> Scenario:
    """The scenario calibrated from a run, with `BIAS_PER_LAG` as its bias."""
    scenario = scenario_of_run(folder)[0]
    phases = [phase.model_copy(update={"bias_per_lag": BIAS_PER_LAG}) for phase in scenario.phase]
    return scenario.model_copy(update={"phase": phases})


def speed_over_default(folder: Path) -> float:
    """A run's speed relative to the default policy, which is simulated on this run's workload and starting knobs."""
    scenario, steps = workload_of(folder), read_run(folder)[1]
    groups = sum(step["groups"] for step in steps)
    lag = sum(step["staleness_mean"] * step["groups"] for step in steps) / groups
    scenario = scenario.model_copy(update={"target_progress": scenario.target_progress / (1 + BIAS_PER_LAG * lag)})
    hours = geometric_mean(simulate(scenario, Policy(), seed)["hours"] for seed in REFERENCE_SEEDS)
    return 3600 * hours / steps[-1]["time_s"]
