"""What Optuna adds to `autopilot` on the proving ground: `python -m benchmarks.proving_tuning COMMAND`.

`search FOLDER` tunes the policy's numbers on the tasks that shaped it, with `trimtab tune`. `study [TASK ...]` runs
each task's job three times, as `trimtab run --study` would. `benchmarks.proving` must have swept the tasks first.
"""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.proving import Results, Seeds, mean_final, mean_hours, scored_seeds, swept_target
from benchmarks.proving_runs import RESULTS, Record, Task, task_names, with_learner
from benchmarks.tables import print_table
from benchmarks.tuning import made, simulated_trial, tuned
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import as_toml
from trimtab.tuning.tune import Options

TUNED_ON = ("skill", "sparse", "growing", "distilgpt2")
RUNS = 3
SEARCHED = {
    "learning_rate.ordinary_kl": [0.001, 0.03],
    "guards.payback_factor": [0.25, 4.0],
    "learning_rate.kl_budget": "pinned",  # it guards against harm that comes after the target, which no trial sees
}
"""What is searched, or not, beside the keys that `tune` searches anyway."""


def search(folder: Path, trials: int = 24, jobs: int = 2) -> None:
    """Write the tuned policy to FOLDER/tuned.toml."""
    folder = made(folder)
    base = folder / "base.toml"
    base.write_text(as_toml(load_policy("autopilot").model_copy(update={"tune": SEARCHED})))
    sources = [folder / f"{name}.toml" for name in TUNED_ON]
    for path in sources:
        task = Task.named(path.stem)
        target = swept_target(task)
        path.write_text(as_toml(with_learner(task.scenario, target_reward=target, text=None)))
    tuned(sources, folder / "tuned.toml", Options(str(base), trials=trials, jobs=jobs))


def study(
    tasks: Annotated[list[str] | None, Argument()] = None, seeds: Seeds = None, results: Results = RESULTS
) -> None:
    """Show how many times sooner than a study's first run its later ones reach the target, and how they end."""
    rows: list[list[Any]] = []
    for name in tasks or task_names():
        task = Task.named(name, results)
        target = swept_target(task)
        first, *later = map(
            list, zip(*(runs_of_a_study(task, seed) for seed in seeds or scored_seeds(task)), strict=True)
        )
        speeds = [mean_hours(task, target, first) / mean_hours(task, target, runs) for runs in later]
        finals = [mean_final(runs) - mean_final(first) for runs in later]
        rows.append([name, *(f"{speed:.2f}, {final:+.3f}" for speed, final in zip(speeds, finals, strict=True))])
    print_table(["task", *(f"run {number}" for number in range(2, RUNS + 1))], rows)


def runs_of_a_study(task: Task, seed: int) -> list[Record]:
    """Each run has a seed of its own. The first is plain `autopilot`, as the study is new."""
    scenario = with_learner(task.scenario, text=None)
    seeds = range(RUNS * seed, RUNS * (seed + 1))
    with tempfile.TemporaryDirectory() as root:
        return [simulated_trial(Path(root), scenario.job(), scenario, load_policy("autopilot"), each) for each in seeds]


if __name__ == "__main__":
    run_command(__doc__, search, study)
