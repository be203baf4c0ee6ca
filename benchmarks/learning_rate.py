"""Times `default` and `autopilot` to a real reward: `python -m benchmarks.learning_rate JOB FOLDER [SEEDS]`.

JOB is `quickstart` or `short-answers`. Finished runs in FOLDER are kept and reused. Run nothing else on the machine
meanwhile. Times are on the run's own clock, which starts once the workers are up.
"""

from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, run_once
from benchmarks.tables import print_table
from trimtab.records.step_record import StepRecord

TARGETS = {"quickstart": (0.85, 3000), "short-answers": (0.7, 480)}
"""Each job's target reward, and the number of groups after which a run gives up."""
SETTINGS = {
    "quickstart": [("default", 2e-5), ("autopilot", 2e-5), ("default", 1e-3), ("autopilot", 1e-3)],
    "short-answers": [("default", 1e-5), ("autopilot", 1e-5), ("autopilot", 1e-6)],
}


class Result(NamedTuple):
    last: StepRecord
    arrived: bool


def result_of(job: str, folder: Path, policy: str, rate: float, seed: int) -> Result:
    target, most_groups = TARGETS[job]
    train = {"learning_rate": rate, "seed": seed, "target_reward": target, "max_groups": most_groups}
    keys = {f"train.{key}": value for key, value in train.items()} | {"cluster.slots": 2}
    run = run_once(EXAMPLES / job / "job.toml", folder / f"{job}-{policy}-{rate:g}-seed{seed}", keys, policy=policy)
    return Result(run.steps[-1], arrived=run.summary["groups"]["trained"] < most_groups)


def main(job: str, folder: Path, seeds: Annotated[int, Argument()] = 3) -> None:
    """The settings take turns, so that a slow spell of the machine hits them all."""
    results = {(each, seed): result_of(job, folder, *each, seed) for seed in range(seeds) for each in SETTINGS[job]}
    rows = []
    for policy, rate in SETTINGS[job]:
        runs = [results[(policy, rate), seed] for seed in range(seeds)]
        seconds = ", ".join(f"{run.last.time_s:.1f}" if run.arrived else "never" for run in runs)
        steps = median(run.last.step for run in runs)
        last_rate = median(run.last.learning_rate for run in runs)
        rollbacks = sum(run.last.rollbacks or 0 for run in runs)
        rows.append([f"`{policy}`", f"{rate:g}", seconds, steps, f"{last_rate:.1e}", rollbacks])
    print_table(["policy", "job's rate", "seconds", "median steps", "median last rate", "rollbacks"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
