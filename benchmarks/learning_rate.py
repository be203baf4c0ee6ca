"""Times `default` and `autopilot` to a real reward: `python -m benchmarks.learning_rate JOB FOLDER [SEEDS]`.

JOB is `quickstart` or `short-answers`. Finished runs in FOLDER are kept and reused. Run nothing else on the machine
meanwhile. Times are on the run's own clock, which starts once the workers are up.
"""

import sys
from pathlib import Path
from statistics import median
from typing import Any

import trimtab
from benchmarks.tables import print_table
from trimtab.config.shipped import shipped_folder
from trimtab.records.run_folder import read_run

TARGETS = {"quickstart": (0.85, 3000), "short-answers": (0.7, 480)}
"""Each job's target reward, and the number of groups after which a run gives up."""
SETTINGS = {
    "quickstart": [("default", 2e-5), ("autopilot", 2e-5), ("default", 1e-3), ("autopilot", 1e-3)],
    "short-answers": [("default", 1e-5), ("autopilot", 1e-5), ("autopilot", 1e-6)],
}


def result_of(job: str, folder: Path, policy: str, rate: float, seed: int) -> dict[str, Any]:
    out, (target, most_groups) = folder / f"{job}-{policy}-{rate:g}-seed{seed}", TARGETS[job]
    if not out.exists():
        train = {"learning_rate": rate, "seed": seed, "target_reward": target, "max_groups": most_groups}
        keys = {f"train.{key}": value for key, value in train.items()} | {"cluster.slots": 2}
        trimtab.run(shipped_folder("examples") / job / "job.toml", policy=policy, out=out, overrides=keys)
    summary, steps = read_run(out)
    arrived = summary["groups"]["trained"] < most_groups
    return steps[-1] | {"arrived": arrived}


def main(job: str, folder: Path, seeds: int) -> None:
    """The settings take turns, so that a slow spell of the machine hits them all."""
    results = {(each, seed): result_of(job, folder, *each, seed) for seed in range(seeds) for each in SETTINGS[job]}
    rows = []
    for policy, rate in SETTINGS[job]:
        runs = [results[(policy, rate), seed] for seed in range(seeds)]
        seconds = ", ".join(f"{run['time_s']:.1f}" if run["arrived"] else "never" for run in runs)
        steps, last_rate, rollbacks = ([run[key] for run in runs] for key in ("step", "learning_rate", "rollbacks"))
        rows.append([f"`{policy}`", f"{rate:g}", seconds, median(steps), f"{median(last_rate):.1e}", sum(rollbacks)])
    print_table(["policy", "job's rate", "seconds", "median steps", "median last rate", "rollbacks"], rows)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 3)
