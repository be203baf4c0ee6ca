"""What the benchmarks share to make real and simulated runs."""

from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import trimtab
from controller.policy import Policy
from trimtab.config.policy_file import load_policy
from trimtab.config.shipped import shipped_folder
from trimtab.records.reading import summary_of_ended_run
from trimtab.records.recorded_steps import iter_steps
from trimtab.records.step_record import StepRecord
from trimtab.simulation.scenario import Scenario
from trimtab.simulation.simulate import simulate

EXAMPLES = shipped_folder("examples")
JOBS = Path(__file__).parent / "jobs"


class Run(NamedTuple):
    summary: dict[str, Any]
    steps: list[StepRecord]

    @property
    def seconds(self) -> float:
        """On the run's own clock, which leaves out start-up."""
        return self.steps[-1].time_s


def trained_tokens(steps: Iterable[StepRecord]) -> int:
    """The tokens of all the steps' responses."""
    return sum(sum(map(sum, step.response_tokens)) for step in steps)


def steps_of(run: Path) -> list[StepRecord]:
    return list(iter_steps(run / "steps.jsonl"))


def run_once(job: Path, out: Path, overrides: dict[str, Any], **options: Any) -> Run:
    """Make the run, unless `out` already holds it. `options` are those of `trimtab.run`."""
    if not out.exists():
        trimtab.run(job, out=out, overrides=overrides, **options)
    return Run(summary_of_ended_run(out), steps_of(out))


def static_policy(**sections: Any) -> Policy:
    """The `static` policy, with these sections in place of its own."""
    return Policy.model_validate(load_policy("static").model_dump() | sections)


def colocated_policy(batching: dict[str, Any]) -> Policy:
    return static_policy(lending={"mode": "pinned", "use": "always"}, batching=batching)


class Cost(NamedTuple):
    hours: float
    gpu_hours: float


def mean_cost(scenario: Scenario, policy: str, seeds: range) -> Cost:
    """Simulate the seeds in parallel, and return the geometric means."""
    with ProcessPoolExecutor() as pool:
        summaries = list(pool.map(partial(simulate, scenario, load_policy(policy)), seeds))
    return Cost(*(geometric_mean(summary[key] for summary in summaries) for key in Cost._fields))
