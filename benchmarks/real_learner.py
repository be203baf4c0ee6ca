"""The shipped policies on a policy that really learns: `python -m benchmarks.real_learner FOLDER [TASK ...]`.

Times are simulated hours to the held-out target. The baselines' settings are slow to find, so FOLDER keeps them.
"""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.tables import print_table
from controller.knobs import Knobs
from trimtab.config.policy_file import load_policy
from trimtab.config.shipped import shipped_folder
from trimtab.simulation.baseline_search import SWEPT_CEILING, Choice, best_choice, fixed_hours
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import Scenario, load_scenario
from trimtab.simulation.simulate import simulate

SEEDS = range(10)
TASKS = ("dense", "sparse", "noisy", "long", "mixed")
LOWER_CEILINGS = (4, 8, 16)


def scenario_of(task: str, *overrides: str) -> Scenario:
    return load_scenario(shipped_folder("examples") / f"learners/{task}.toml", overrides)


def baselines(folder: Path, task: str) -> dict[str, Any]:
    """The best fixed settings at the job's rate and with a swept one, and their mean hours on the scored seeds."""
    if not (path := folder / f"{task}.json").exists():
        static, _ = best_choice(scenario := scenario_of(task), "async")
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
    hours, stalled, collapsed = [], 0, 0
    for seed in SEEDS:
        summary = simulate(scenario_of(task, *overrides), load_policy(policy), seed, [records := Records()])
        hours.append(summary["hours"])
        stalled += not summary["reached_target"]
        collapsed += records.steps[-1]["collapsed"]
    return Runs(geometric_mean(hours), stalled, collapsed)


def row_for(folder: Path, task: str) -> list[Any]:
    (_, static_hours), (swept, swept_hours) = baselines(folder, task).values()
    learner = scenario_of(task).learner
    assert learner

    def autopilot(factor: float, ceiling: int) -> Runs:
        rate = learner.learning_rate * swept.rate_factor * factor
        return runs(task, "autopilot", f"learner.learning_rate={rate}", f"staleness_ceiling={ceiling}")

    default, low, high = runs(task, "default"), autopilot(0.1, SWEPT_CEILING), autopilot(10, SWEPT_CEILING)
    ceilings = [*(autopilot(10, ceiling).hours for ceiling in LOWER_CEILINGS), high.hours]
    row = [task, f"{60 * static_hours:.1f}", f"{60 * swept_hours:.1f}", f"{static_hours / default.hours:.2f}"]
    row += [f"{each.hours / swept_hours:.2f}" for each in (low, high)]
    row += [low.stalled + high.stalled, low.collapsed + high.collapsed, f"{high.hours / min(ceilings):.2f}"]
    print(*row, default, *(f"{hours:.3f}" for hours in ceilings), file=sys.stderr, flush=True)
    return row


def main(folder: Path, tasks: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(row_for, [folder] * len(tasks), tasks))
    minutes = ["best_static, minutes", "best_swept, minutes"]
    autopilot = ["autopilot from x0.1, time", "from x10", "stalled", "collapsed", "ceiling 32, time"]
    print_table(["task", *minutes, "default, speed", *autopilot], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(TASKS))
