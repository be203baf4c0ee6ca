"""The shipped policies on a policy that really learns: `python -m benchmarks.real_learner FOLDER [TASK ...]`.

Times are simulated minutes to the held-out target. The baselines' settings are slow to find, so FOLDER keeps them.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any, NamedTuple

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from controller.knobs import Knobs
from trimtab.config.policy_file import load_policy
from trimtab.simulation.baseline_search import SWEPT_CEILING, Choice, best_choice, fixed_hours
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import Scenario, load_scenario
from trimtab.simulation.simulate import simulate

SEEDS = range(10)
TASKS = ("dense", "sparse", "noisy", "long", "mixed")
LOWER_CEILINGS = (4, 8, 16)


def scenario_of(task: str, *overrides: str) -> Scenario:
    return load_scenario(EXAMPLES / f"learners/{task}.toml", overrides)


def baselines(folder: Path, task: str) -> dict[str, Any]:
    """The best fixed settings at the job's rate and with a swept one, and their mean hours on the scored seeds."""
    path = folder / f"{task}.json"
    if not path.exists():
        scenario = scenario_of(task)
        static, _ = best_choice(scenario, "async")
        swept, _ = best_choice(scenario, "async", [static], swept=True)
        if swept == static:  # the search is local, so try again from a bolder start
            bold = Choice(static.knobs._replace(max_staleness=SWEPT_CEILING), 2.0)
            swept, _ = best_choice(scenario, "async", [bold], swept=True)
        found = {
            name: [*choice, geometric_mean(fixed_hours(scenario, choice, seed) for seed in SEEDS)]
            for name, choice in (("static", static), ("swept", swept))
        }
        path.write_text(json.dumps(found))
    stored = json.loads(path.read_text())
    return {name: (Choice(Knobs(*knobs), *rest), hours) for name, (knobs, *rest, hours) in stored.items()}


class Runs(NamedTuple):
    hours: float
    """The geometric mean. A run that never reaches the target counts as the scenario's `max_hours`."""
    stalled: int
    collapsed: int


def runs(task: str, policy: str, *overrides: str) -> Runs:
    hours = []
    stalled = collapsed = 0
    for seed in SEEDS:
        records = Records()
        summary = simulate(scenario_of(task, *overrides), load_policy(policy), seed, [records])
        hours.append(summary["hours"])
        if not summary["reached_target"]:
            stalled += 1
        if records.steps[-1].collapsed:
            collapsed += 1
    return Runs(geometric_mean(hours), stalled, collapsed)


def row_for(folder: Path, task: str) -> list[Any]:
    (_, static_hours), (swept, swept_hours) = baselines(folder, task).values()
    learner = scenario_of(task).learner
    assert learner

    def autopilot(rate_factor: float, ceiling: int = SWEPT_CEILING) -> Runs:
        rate = learner.learning_rate * swept.rate_factor * rate_factor
        return runs(task, "autopilot", f"learner.learning_rate={rate}", f"staleness_ceiling={ceiling}")

    low, high = autopilot(0.1), autopilot(10)
    hours = [static_hours, runs(task, "default").hours, swept_hours, low.hours, high.hours]
    row = [task, *(f"{60 * each:.1f}" for each in hours), low.stalled + high.stalled, low.collapsed + high.collapsed]
    at_best_ceiling = min(high.hours, *(autopilot(10, ceiling).hours for ceiling in LOWER_CEILINGS))
    row.append(f"{high.hours / at_best_ceiling:.2f}")
    print(*row, file=sys.stderr, flush=True)
    return row


def main(folder: Path, tasks: Annotated[list[str] | None, Argument()] = None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(partial(row_for, folder), tasks or TASKS))
    minutes = ["best_static", "default", "best_swept", "autopilot from x0.1", "from x10"]
    print_table(["task", *minutes, "autopilot stalled", "collapsed", "ceiling 32, over the best one's time"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
