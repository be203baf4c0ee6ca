"""Jobs with an environment: `python -m benchmarks.agents PART [ARGUMENT]`.

`fit TURNS.csv` fits the search agent's scenario to PolyTrace's Search-R1 episodes. `simulated` compares `default` with
the best fixed settings in the two agents' scenarios. `slow_tools FOLDER` does so in real runs whose tool takes a
second; finished runs in FOLDER are kept and reused. Run nothing else on the machine meanwhile.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, run_once
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.simulation.baseline_search import best_choice, fixed_hours, shortened
from trimtab.simulation.calibration.environment import fit_waits
from trimtab.simulation.calibration.phases import fit_lengths
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate

SIMULATED_SEEDS = range(5)
REAL_SEEDS = range(3)
SWEEP_SEED = 99
TASK = {"train.target_reward": 0.8, "train.max_groups": 3000, "train.max_time_s": 400}
SEATS = 32
START = {"start.batch_groups": 8, "start.max_staleness": 2, "start.concurrency": SEATS}
SWEEP = [(batch, seats, 1024) for batch in (4, 8, 16) for seats in (SEATS, 256)] + [(8, 256, 256), (8, 256, 512)]
"""The batch size, the seats and the episodes in flight. The staleness limit is at its ceiling."""


def fit(turns_csv: Path) -> None:
    """Fit the keys of `search-agent-16`."""
    turns = pd.read_csv(turns_csv)
    episode = ["step", "group", "sample"]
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
    """Compare `default` with the best fixed settings in two scenarios."""
    with ProcessPoolExecutor() as pool:
        rows = pool.map(simulated_row, ("search-agent-16", "coding-agent-16"))
        print_table(["scenario", "speed", "lowest", "highest", "best fixed"], rows)


def seconds_to_target(folder: Path, name: str, policy: str, seed: int, keys: dict[str, Any]) -> float:
    overrides = TASK | keys | {"train.seed": seed}
    run = run_once(EXAMPLES / "tool-use/job.toml", folder / f"{name}-seed{seed}", overrides, policy=policy)
    print(f"{name}, seed {seed}: {run.seconds:.1f} s, reward {run.summary['reward_last']:.2f}", flush=True)
    return run.seconds


def slow_tools(folder: Path) -> None:
    """Choose the best fixed settings on a seed of their own, and time them beside `default` on the others."""
    os.environ["BOXES_LOOK_S"] = "1"
    names = "start.batch_groups", "start.concurrency", "start.episodes"
    fixed = {
        "-".join(map(str, each)): dict(zip(names, each, strict=True)) | {"start.max_staleness": 8} for each in SWEEP
    }
    best = min(fixed, key=lambda name: seconds_to_target(folder, name, "static", SWEEP_SEED, fixed[name]))
    settings = {"default": ("default", START), best: ("static", fixed[best])}
    times = [
        [seconds_to_target(folder, name, policy, seed, keys) for name, (policy, keys) in settings.items()]
        for seed in REAL_SEEDS
    ]
    rows = [[seed, *row, row[1] / row[0]] for seed, row in zip(REAL_SEEDS, times, strict=True)]
    means = ["mean", *map(geometric_mean, zip(*(row[1:] for row in rows), strict=True))]
    print_table(["seed", *settings, "default's speed"], [*rows, means])
    one_to_a_seat = START | {"start.episodes": SEATS, "start.max_staleness": 8}
    for seed in REAL_SEEDS:  # these take longer than all the rest, so they come last
        seconds_to_target(folder, "one-episode-to-a-seat", "static", seed, one_to_a_seat)


if __name__ == "__main__":
    run_command(__doc__, fit, simulated, slow_tools)
