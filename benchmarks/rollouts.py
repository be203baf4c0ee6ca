"""What keeping rollouts costs: `python -m benchmarks.rollouts PART FOLDER`. Run nothing else meanwhile."""

import math
import random
import resource
import string
import time
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace
from typing import Any

import psutil

from benchmarks.command_line import run_command
from benchmarks.report import STEPS, write_long_run
from benchmarks.runs import EXAMPLES, run_once
from benchmarks.speed import SCENARIOS, command_s
from benchmarks.tables import print_table
from controller.policy import Policy
from sampler.rollout import Rollout
from trimtab.live.group_store import StoredGroup
from trimtab.live.rollout_log import RolloutLog
from trimtab.records.run_folder import RunFolder
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate

GROUPS_A_STEP = 10
GROUP_SIZE = 10
ROWS = 20_000
TOKENS = 250


def keep_rollouts(folder: RunFolder) -> dict[str, str]:
    draws = random.Random(0)
    words = ["".join(draws.choices(string.ascii_lowercase, k=4)) for _ in range(2000)]
    text = " ".join(draws.choices(words, k=10**6))
    dataset: Any = SimpleNamespace(prompt=lambda row: text[row : row + 200])
    group = StoredGroup(0, 0, {}, finished=[Rollout(0, index, [], TOKENS) for index in range(GROUP_SIZE)])
    for rollout in group.finished:
        rollout.add_observation([0] * TOKENS)
    log = RolloutLog(folder, 2000)
    memory_mb = []
    began = time.process_time()
    for step in range(1, STEPS + 1):
        for number in range(GROUPS_A_STEP):
            group.row = (step * GROUPS_A_STEP + number) % ROWS
            for rollout in group.finished:
                rollout.text = text[(start := draws.randrange(len(text) - 1000)) : start + 1000]
            log.add(log.chosen(step, dataset, group, [draws.random() for _ in range(GROUP_SIZE)]))
        log.write_if_due()
        memory_mb.append(psutil.Process().memory_info().rss / 1e6)
    log.flush()
    each_us = 1e6 * (time.process_time() - began) / (STEPS * GROUPS_A_STEP * GROUP_SIZE)
    return {
        "CPU time for a rollout": f"{each_us:.1f} microseconds",
        "peak memory in each half": f"{max(memory_mb[: STEPS // 2]):.0f} and {max(memory_mb[STEPS // 2 :]):.0f} MB",
    }


def million(folder: Path) -> None:
    """Keep a million of 1,000 characters, over the steps of `benchmarks.report`, and leave their report in FOLDER."""
    short = Records()
    simulate(load_scenario(SCENARIOS / "growing-64.toml", []), Policy(), 0, [short])
    (folder := folder.resolve()).mkdir(parents=True)
    write_long_run(folder / "run", short)
    run = RunFolder(folder / "run", Policy(), Policy(), resume=True)
    figures = keep_rollouts(run)
    run.close({"status": "finished"})
    seconds = command_s("report", run.path, "--out", folder / "report.html")
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    figures["the report"] = f"{seconds:.1f} s, {peak_mb:.0f} MB of memory"
    figures["the page"] = f"{(folder / 'report.html').stat().st_size / 1e6:.1f} MB"
    print_table(["what", "cost"], figures.items())


def on_and_off(folder: Path, pairs: int = 8) -> None:
    """Time the quickstart with and without them, in turns. With no lag, both runs of a pair sample the same tokens."""
    keys = {"cluster.slots": 2, "start.max_staleness": 0, "train.max_groups": 320}
    ratios = []
    for pair in range(pairs):
        seconds = {}
        for size_mb in (2000, 0) if pair % 2 else (0, 2000):
            sized = keys | {"monitor.rollouts_mb": size_mb}
            run = run_once(EXAMPLES / "quickstart/job.toml", folder / f"{size_mb}-{pair}", sized, policy="static")
            seconds[size_mb] = run.seconds - run.steps[0].time_s
        ratios.append(seconds[2000] / seconds[0])
    error = stdev(ratios) / math.sqrt(pairs)
    print(f"A run that keeps them takes {fmean(ratios):.3f} times as long, with a standard error of {error:.3f}.")


if __name__ == "__main__":
    run_command(__doc__, million, on_and_off)
