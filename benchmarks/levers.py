"""What each of a job's keys adds to `autopilot` on the proving ground: `python -m benchmarks.levers [TASK ...]`.

Every run starts from the job's own rate, and is compared with the faster of the task's two swept baselines. The runs
are stored with those of `benchmarks.proving`, which must have swept and scored the task first.
"""

from statistics import fmean, geometric_mean
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from benchmarks.command_line import run_command
from benchmarks.proving import BASELINES, Results, Seeds, key_of, mean_final, mean_hours, scored_seeds, swept_target
from benchmarks.proving_runs import RESULTS, Setting, Task, curve_of, task_names
from benchmarks.proving_sweep import PILOT_SEED, SEEDS
from benchmarks.tables import print_table

LEVERS = {
    "none": [],
    "skipping": ["data.skip_equal_prompts=true"],
    "reuse": ["train.reuse=2"],
    "minibatches": ["train.minibatches=2"],
    "ceiling 32": ["train.staleness_ceiling=32"],
}


def compared(task: Task, changes: list[str], seeds: list[int]) -> tuple[float, float]:
    """Return the time to the target over the baseline's, and the final reward less the baseline's."""
    target = swept_target(task)
    baselines = [[task.fixed_run(Setting.read(key_of(task, arm)), seed) for seed in seeds] for arm in BASELINES]
    theirs = min(baselines, key=lambda runs: mean_hours(task, target, runs))
    ours = [task.changed_run("autopilot", changes, seed) for seed in seeds]
    return mean_hours(task, target, ours) / mean_hours(task, target, theirs), mean_final(ours) - mean_final(theirs)


def sweep_cost(task: Task) -> list[float]:
    """Return the runs that the sweep made, their GPU-hours, and those of one whole run. Its timing runs are free."""
    runs = [run for seed in (*SEEDS, PILOT_SEED) for run in task.records(seed=seed)]
    gpus = task.scenario.gpus
    return [len(runs), gpus * sum(curve_of(run)[-1].hours for run in runs), gpus * task.scenario.learner.max_hours]


def main(
    tasks: Annotated[list[str] | None, Argument()] = None,
    lever: Annotated[list[str] | None, Option(help=f"By default all of {', '.join(LEVERS)}.")] = None,
    seeds: Seeds = None,
    results: Results = RESULTS,
) -> None:
    if unknown := set(lever or ()) - set(LEVERS):
        raise BadParameter(f"there is no lever {min(unknown)}; choose from {', '.join(LEVERS)}")
    names = tasks or task_names()
    chosen = [Task.named(name, results) for name in names]
    rows: list[list[Any]] = []
    for name in lever or LEVERS:
        scores = [compared(task, LEVERS[name], seeds or scored_seeds(task)) for task in chosen]
        ratios, differences = zip(*scores, strict=True)
        scores.append((geometric_mean(ratios), fmean(differences)))
        rows.append([name, *(f"{ratio:.2f}, {difference:+.3f}" for ratio, difference in scores)])
    print_table(["lever", *names, "mean"], rows)
    costs = [[name, *sweep_cost(task)] for name, task in zip(names, chosen, strict=True)]
    print_table(["task", "the sweep's runs", "their GPU-hours", "those of one run"], costs)


if __name__ == "__main__":
    run_command(__doc__, main)
