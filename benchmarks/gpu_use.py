"""What width, routing and giving slots back are worth (simulated): `python -m benchmarks.gpu_use OLD_CHECKOUT SEEDS`.

OLD_CHECKOUT is a checkout of the release to compare with, which runs in this environment.
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.tables import print_table
from trimtab.config.policy_file import load_policy
from trimtab.config.shipped import shipped_folder
from trimtab.simulation.planning.shopping import at_best_width
from trimtab.simulation.scenario import Scenario, load_scenario
from trimtab.simulation.simulate import simulate

NAMES = "steady-64", "growing-64", "growing-512"
PESSIMISTIC_BASE = {1: 1.0, 2: 0.84, 4: 0.73, 8: 0.73}
"""How Llama-3-8B's base latency fell with the width on an older vLLM (argonne-lcf/LLM-Inference-Bench, up to 4)."""


def released(checkout: Path, name: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        arguments = f"examples/scenarios/{name}.toml", f"--seed={seed}", f"--out={scratch}/run", "--json"
        command = [sys.executable, "-m", "trimtab", "simulate", *arguments]
        return json.loads(subprocess.run(command, cwd=checkout, check=True, capture_output=True).stdout)


def pessimistic(narrow: Scenario, wide: Scenario) -> Scenario:
    base_ms = narrow.profile.decode.base_ms * PESSIMISTIC_BASE[wide.profile.gpus_per_slot]
    decode = wide.profile.decode.model_copy(update={"base_ms": base_ms})
    return wide.model_copy(update={"profile": wide.profile.model_copy(update={"decode": decode})})


def rows(pool: ProcessPoolExecutor, checkout: Path, name: str, seeds: range) -> tuple[list[Any], list[Any]]:
    path = shipped_folder("examples") / f"scenarios/{name}.toml"
    narrow = load_scenario(path, ["overlap_sync=true"])
    wide, default, thrifty = at_best_width(narrow), load_policy("default"), load_policy("thrifty")
    cases = [(each, default) for each in (load_scenario(path), narrow, wide, pessimistic(narrow, wide))]
    old = [pool.submit(released, checkout, name, seed) for seed in seeds]
    runs = [
        [pool.submit(simulate, *case, seed) for seed in seeds] for case in (*cases, (narrow, thrifty), (wide, thrifty))
    ]
    old_hours, *hours = (geometric_mean(run.result()["hours"] for run in case) for case in (old, *runs))
    costs = [geometric_mean(run.result()["gpu_hours"] for run in case) for case in runs]
    savings = [figure for at in (1, 2) for figure in (hours[at] / hours[at + 3], costs[at + 3] / costs[at])]
    return [name, old_hours, *(old_hours / each for each in hours[:4]), wide.profile.gpus_per_slot], [name, *savings]


if __name__ == "__main__":
    with ProcessPoolExecutor() as processes:
        tables = [rows(processes, Path(sys.argv[1]), name, range(int(sys.argv[2]))) for name in NAMES]
    speeds, savings = zip(*tables, strict=True)
    print_table(["scenario", "old hours", "routing", "and overlap", "and width", "pessimistic", "width"], speeds)
    print_table(["thrifty", "speed at width 1", "GPU-hours", "speed at the best width", "GPU-hours"], savings)
