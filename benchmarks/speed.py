"""How long the tools themselves take: `python -m benchmarks.speed`. Run nothing else on the machine meanwhile."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import trimtab.scheduling.control_loop
from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from benchmarks.timed_process import timed_python
from controller.control import decide
from controller.policy import Policy
from trimtab.simulation.scenario import load_scenario
from trimtab.simulation.simulate import simulate

SCENARIOS = EXAMPLES / "scenarios"
PROGRESS_OF_500_STEPS = 313


def command_s(*arguments: object, repeats: int = 3) -> float:
    """The median time of the whole command, start-up included."""
    seconds = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            seconds.append(timed_python("-m", "trimtab", *arguments, cwd=Path(folder)).wall_s)
    return median(seconds)


def simulation_s(progress: int, repeats: int) -> float:
    """The planner moves the split and the concurrency; the batch stays at 64 groups of 8."""
    keys = (f"target_progress={progress}", "start.batch_groups=64", "start.max_staleness=8")
    arguments = (SCENARIOS / "steady-64.toml", "--policy=conservative", *(f"--set={key}" for key in keys))
    return command_s("simulate", *arguments, repeats=repeats)


def decisions_ms() -> list[float]:
    taken = []

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        turn = decide(*arguments)
        taken.append(1e3 * (time.perf_counter() - started))
        return turn

    trimtab.scheduling.control_loop.decide = timed
    simulate(load_scenario(SCENARIOS / "growing-512.toml", ["gpus=1024", "target_progress=60"]), Policy(), 0)
    return taken


def main() -> None:
    short_s = simulation_s(PROGRESS_OF_500_STEPS, repeats=3)
    long_s = simulation_s(10 * PROGRESS_OF_500_STEPS, repeats=1)
    plan_s = command_s("plan", SCENARIOS / "growing-512.toml", "--set=gpus=1024")
    decisions = decisions_ms()
    rows = [
        ["`trimtab --help`", f"{command_s('--help'):.2f} s"],
        ["`plan`, 1,024 GPUs, drifting", f"{plan_s:.2f} s"],
        ["`simulate`, 64 GPUs, 500 steps of 64 x 8", f"{short_s:.2f} s"],
        ["ten times as many steps", f"{long_s / short_s:.1f} times as long"],
        ["a decision at 1,024 GPUs", f"{median(decisions):.1f} ms median, {max(decisions):.0f} ms at most"],
    ]
    print_table(["what", "time"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
