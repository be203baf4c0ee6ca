"""Memory and file descriptors over a long run with many role moves: `python -m benchmarks.soak FOLDER [MINUTES]`."""

import contextlib
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import psutil
from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from benchmarks.watched_run import WatchedRun

INTERVAL_S = 10.0
PARTS = 5


def usage(processes: list[psutil.Process]) -> tuple[float, int, int]:
    """Private megabytes, file descriptors and threads."""
    memory = descriptors = threads = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            info = process.memory_info()
            memory += info.rss - info.shared
            descriptors += process.num_fds()
            threads += process.num_threads()
    return memory / 1e6, descriptors, threads


def main(folder: Path, minutes: Annotated[float, Argument()] = 30) -> None:
    script = [{"step": 8 * n, "trainers": (1, 2, 3, 2)[n % 4]} for n in range(1, 1500)]
    keys = {
        "train.max_groups": 10**9,
        "train.max_time_s": 60 * minutes,
        "train.checkpoint_every_steps": 50,
        "rollout.max_tokens": 24,
        "start.batch_groups": 4,
        "start.max_staleness": 2,
        "cluster.slots": 3,
        "cluster.cpu_share": 0.1,
        "cluster.weight_sync": "broadcast",
    }
    run = WatchedRun(folder, 2000, script, keys)
    readings = []
    driver = psutil.Process(run.process.pid)
    while run.running:
        time.sleep(INTERVAL_S)
        workers = run.workers()
        if run.running and len(workers) == 3 and run.step():
            others = [process for process in run.descendants() if process not in workers]
            readings.append({"driver": usage([driver]), "workers": usage(workers), "Ray and rewards": usage(others)})
    summary = run.summary()
    print({key: summary.get(key) for key in ("status", "steps", "role_moves", "faults", "broadcasts")})
    parts = [readings[len(readings) * part // PARTS : len(readings) * (part + 1) // PARTS] for part in range(PARTS)]
    rows = [
        [f"{who}: {unit}", *(round(median(reading[who][index] for reading in part)) for part in parts)]
        for who in readings[0]
        for index, unit in enumerate(("MB", "descriptors", "threads"))
    ]
    print_table(["median up to minute", *(f"{minutes * (part + 1) / PARTS:g}" for part in range(PARTS))], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
