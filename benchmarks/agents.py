"""Jobs with an environment: `python -m benchmarks.agents PART [ARGUMENT]`.

`fit TURNS.csv` fits the search agent's scenario to PolyTrace's Search-R1 episodes. `simulated` compares `default` with
the best fixed settings in the two agents' scenarios. `slow-tools FOLDER` does so in real runs whose tool takes a
second; finished runs in FOLDER are kept and reused. Run nothing else on the machine meanwhile.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd

import trimtab
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.config.shipped import shipped_folder
from trimtab.records.run_folder import read_run
from trimtab.simulation.baseline_search import best_choice, fixed_hours, shortened
from trimtab.simulation.calibration.environment import fit_waits
from trimtab.simulation.calibration.phases import fit_lengths
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate

EXAMPLES = shipped_folder("examples")
SIMULATED_SEEDS, REAL_SEEDS = range(5), range(3)
TASK = {"train.target_reward": 0.8, "train.max_groups": 3000, "train.max_time_s": 400}
SEATS = 32
START = {"start.batch_groups": 8, "start.max_staleness": 2, "start.concurrency": SEATS}
SWEEP = [(batch, seats, 1024) for batch in (4, 8, 16) for seats in (SEATS, 256)] + [(8, 256, 256), (8, 256, 512)]
"""The batch size, the seats and the episodes in flight. The staleness limit is at its ceiling."""


def fit(path: str) -> None:
    turns, episode = pd.read_csv(path), ["step", "group", "sample"]
    calls = turns[turns.turn < turns.groupby(episode).turn.transform("max")]
    lengths = turns.groupby(episode).generated_tokens.sum().unstack().to_numpy(float)
    means = {"turns": len(turns) / lengths.size, "observation_tokens": calls.observation_tokens.mean()}
    means["prompt_tokens"] = turns[turns.turn == 0].context_tokens.mean()
    print_table(["key", "value"], (means | fit_waits(calls.tool_s.to_numpy()) | fit_lengths(lengths, 8192)).items())


def simulated_row(name: str) -> list[Any]:
    scenario = load_scenario(EXAMPLES / f"scenarios/{name}.toml")
    found = [best_choice(shortened(scenario), family) for family in ("async", "colocated")]
    best, _ = min(found, key=lambda each: each[1])
    speeds = [
        fixed_hours(scenario, best, seed) / simulate(scenario, Policy(), seed)["hours"] for seed in SIMULATED_SEEDS
    ]
    return [name, geometric_mean(speeds), min(speeds), max(speeds), f"{tuple(best.knobs)}, {best.episodes} episodes"]


def simulated() -> None:
    with ProcessPoolExecutor() as pool:
        rows = pool.map(simulated_row, ("search-agent-16", "coding-agent-16"))
        print_table(["scenario", "speed", "lowest", "highest", "best fixed"], rows)


def seconds_to_target(folder: Path, name: str, policy: str, seed: int, keys: dict[str, Any]) -> float:
    if not (out := folder / f"{name}-seed{seed}").exists():
        trimtab.run(
            EXAMPLES / "tool-use/job.toml", policy=policy, out=out, overrides=TASK | keys | {"train.seed": seed}
        )
    summary, steps = read_run(out)
    print(f"{out.name}: {steps[-1]['time_s']:.1f} s, reward {summary['reward_last']:.2f}", flush=True)
    return float(steps[-1]["time_s"])


def slow_tools(given: str) -> None:
    """The best fixed settings are chosen on a seed of their own, and then timed on the others."""
    os.environ["BOXES_LOOK_S"], folder = "1", Path(given)
    names = "start.batch_groups", "start.concurrency", "start.episodes"
    fixed = {
        "-".join(map(str, each)): dict(zip(names, each, strict=True)) | {"start.max_staleness": 8} for each in SWEEP
    }
    best = min(fixed, key=lambda name: seconds_to_target(folder, name, "static", 99, fixed[name]))
    runs = {
        "default": ("default", START),
        best: ("static", fixed[best]),
        "one-episode-to-a-seat": ("static", START | {"start.episodes": SEATS, "start.max_staleness": 8}),
    }
    times = [
        [seconds_to_target(folder, name, policy, seed, keys) for name, (policy, keys) in runs.items()]
        for seed in REAL_SEEDS
    ]
    print_table(
        ["seed", *runs],
        [*([seed, *row] for seed, row in enumerate(times)), ["mean", *map(geometric_mean, zip(*times, strict=True))]],
    )


if __name__ == "__main__":
    {"fit": fit, "simulated": simulated, "slow-tools": slow_tools}[sys.argv[1]](*sys.argv[2:])
