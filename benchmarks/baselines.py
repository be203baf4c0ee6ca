"""The default policy against every baseline, simulated: `python -m benchmarks.baselines [SCENARIO.toml ...]`."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

from benchmarks.tables import print_table
from trimtab.config.policy_file import load_policy
from trimtab.config.shipped import shipped_folder
from trimtab.simulation.compare import compare
from trimtab.simulation.scenario import load_scenario

SEEDS = range(3)
BASELINES = ("best_static", "best_swept", "informed", "lending", "launch_plan", "colocated", "even_split", "sync")


def scenario_files() -> list[Path]:
    """`benchmarks.agents` has the shipped scenarios with an environment."""
    shipped = sorted((shipped_folder("examples") / "scenarios").glob("*.toml"))
    return [Path(name) for name in sys.argv[1:]] or [path for path in shipped if not load_scenario(path).environment]


def row_for(path: Path) -> list[Any]:
    scenario = load_scenario(path)
    results = [compare(scenario, load_policy("default"), seed) for seed in SEEDS]
    speeds = [
        geometric_mean(each["hours"][name] / each["hours"]["controller"] for each in results) for name in BASELINES
    ]
    drifts = len(scenario.phase) > 1 or bool(scenario.event)
    hours, moves = fmean(each["hours"]["controller"] for each in results), fmean(each["role_moves"] for each in results)
    static = "/".join(str(value) for value in list(results[0]["settings"]["best_static"].values())[:4])
    print(path.stem, *(f"{speed:.3f}" for speed in speeds), static, file=sys.stderr, flush=True)
    return [path.stem, drifts, f"{hours:.2f}", f"{moves:.1f}", *speeds, static]


def main() -> None:
    with ProcessPoolExecutor() as pool:
        rows = list(pool.map(row_for, scenario_files()))
    means = [
        [name, "", "", *(geometric_mean(row[4 + index] for row in chosen) for index in range(len(BASELINES))), ""]
        for name, kinds in (("**steady**", {False}), ("**drifting**", {True}), ("**all**", {False, True}))
        if (chosen := [row for row in rows if row[1] in kinds])
    ]
    print_table(
        ["scenario", "hours", "moves", *BASELINES, "best_static is"], [row[:1] + row[2:] for row in rows] + means
    )


if __name__ == "__main__":
    main()
