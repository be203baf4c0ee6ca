"""The default policy against every baseline, simulated: `python -m benchmarks.baselines [SCENARIO.toml ...]`."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Annotated, Any, NamedTuple

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from trimtab.config.policy_file import load_policy
from trimtab.simulation.compare import compare
from trimtab.simulation.scenario import load_scenario

SEEDS = range(3)
BASELINES = ("best_static", "best_swept", "informed", "lending", "launch_plan", "colocated", "even_split", "sync")


class Result(NamedTuple):
    drifts: bool
    speeds: list[float]
    """The policy's speed as a multiple of that of each of `BASELINES`."""
    row: list[Any]


def single_turn_scenarios() -> list[Path]:
    """`benchmarks.agents` has the shipped scenarios with an environment."""
    return [path for path in sorted(EXAMPLES.glob("scenarios/*.toml")) if not load_scenario(path).environment]


def result_for(path: Path) -> Result:
    scenario = load_scenario(path)
    runs = [compare(scenario, load_policy("default"), seed) for seed in SEEDS]
    speeds = [geometric_mean(run["hours"][name] / run["hours"]["controller"] for run in runs) for name in BASELINES]
    hours = fmean(run["hours"]["controller"] for run in runs)
    moves = fmean(run["role_moves"] for run in runs)
    static = "/".join(str(value) for value in list(runs[0]["settings"]["best_static"].values())[:4])
    print(path.stem, *(f"{speed:.3f}" for speed in speeds), static, file=sys.stderr, flush=True)
    drifts = len(scenario.phase) > 1 or bool(scenario.event)
    return Result(drifts, speeds, [path.stem, f"{hours:.2f}", f"{moves:.1f}", *speeds, static])


def main(scenarios: Annotated[list[Path] | None, Argument()] = None) -> None:
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(result_for, scenarios or single_turn_scenarios()))
    rows = [result.row for result in results]
    kinds = {
        "**steady**": [result.speeds for result in results if not result.drifts],
        "**drifting**": [result.speeds for result in results if result.drifts],
        "**all**": [result.speeds for result in results],
    }
    for name, speeds in kinds.items():
        if speeds:
            rows.append([name, "", "", *map(geometric_mean, zip(*speeds, strict=True)), ""])
    print_table(["scenario", "hours", "moves", *BASELINES, "best_static is"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
