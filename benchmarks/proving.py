"""The policies against the best fixed settings, on real transformers: `python -m benchmarks.proving COMMAND`.

`sweep TASK` finds the fixed settings, `score TASK` runs each arm, and `table` prints what is stored. TASK is a folder
of examples/proving. Every run is stored as it ends, so a command that is stopped goes on where it was.
"""

import math
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from benchmarks.command_line import run_command
from benchmarks.proving_layout import groups_per_s
from benchmarks.proving_runs import (
    RESULTS,
    OutOfTime,
    Record,
    Setting,
    Task,
    controller_digest,
    curve_of,
    reachable_target,
    rounded_rate,
    target_of,
    task_names,
)
from benchmarks.proving_sweep import Sweep
from benchmarks.tables import print_table
from trimtab.monitoring.formatting import NORMAL_QUANTILE_95
from trimtab.proving.curve import Point, hours_to

BASELINES = ("job-rate", "swept")
AUTOPILOT_FACTORS = {"autopilot-low": 0.1, "autopilot-high": 10.0}
ARMS = ("job-rate", "default", "swept", *AUTOPILOT_FACTORS)
UNFINISHED = 3
STANDING_STILL = {"learning_rate": 1e-12, "evaluations": 1, "text": None}

Results = Annotated[Path, Option(help="The folder of stored runs.")]
Seconds = Annotated[float, Option(help=f"Start no run after this time, and exit with {UNFINISHED}.")]
Seeds = Annotated[list[int] | None, Option("--seed", help="By default 0 to 4, or 0 to 2 for a pretrained model.")]


def sweep(
    task: str,
    most_runs: Annotated[int, Option(help="The most settings that the search tries.")] = 18,
    seconds: Seconds = math.inf,
    results: Results = RESULTS,
) -> None:
    """Find the best fixed settings."""
    try:
        found = Sweep(Task.named(task, results, seconds), most_runs).run()
    except OutOfTime:
        raise Exit(UNFINISHED) from None
    print(
        f"The held-out reward starts at {found['start']:.3f}, and the best setting ends at {found['best_reward']:.3f}."
    )
    print_table(["best", "setting"], [[kind, Setting.read(each)] for kind, each in found["best"].items()])


def score(
    task: str,
    arm: Annotated[list[str] | None, Option(help=f"By default all of {', '.join(ARMS)}.")] = None,
    seeds: Seeds = None,
    text: Annotated[Path | None, Option(help="Replaces the scenario's text for the perplexity.")] = None,
    seconds: Seconds = math.inf,
    results: Results = RESULTS,
) -> None:
    """Run the arms that aren't stored, and print the task's tables."""
    if unknown := set(arm or ()) - set(ARMS):
        raise BadParameter(f"there is no arm {min(unknown)}; choose from {', '.join(ARMS)}")
    chosen = Task.named(task, results, seconds)
    if not chosen.records(sweep=True):
        raise BadParameter(f"{task} has no finished sweep for its present files; run `sweep {task}` first")
    text = text or chosen.text
    try:
        for seed in seeds or scored_seeds(chosen):
            for name in arm or ARMS:
                key = key_of(chosen, name)
                if name in BASELINES:
                    run = chosen.fixed_run(Setting.read(key), seed, text)
                else:
                    run = chosen.policy_run(key["policy"], key["rate"], seed, text)
                print(f"{name}, seed {seed}:", *(f"{point.reward:.2f}" for point in curve_of(run)), file=sys.stderr)
    except OutOfTime:
        raise Exit(UNFINISHED) from None
    table([task], seeds, results=results)


def table(
    tasks: Annotated[list[str] | None, Argument()] = None,
    seeds: Seeds = None,
    paths: Annotated[bool, Option(help="Also show each run's settings at each evaluation.")] = False,
    results: Results = RESULTS,
) -> None:
    """Print the stored scores.

    An arm marked * has runs from before the controller's code last changed. A ratio marked ? rests on extrapolation,
    because some runs of the arm or of its baseline missed the target.
    """
    scores = []
    gains = []
    settings = []
    for name in tasks or task_names():
        task = Task.named(name, results)
        if not task.records(sweep=True):
            continue
        arms = {arm: _stored(task, arm, seeds or scored_seeds(task)) for arm in ARMS}
        scores += _score_rows(task, arms)
        for arm, runs in arms.items():
            gains += [[task.folder.name, arm, *_gain_cells(runs)]] if runs else []
            settings += [[task.folder.name, arm, run["seed"], *_path_cells(run)] for run in runs]
    times = ["target", "minutes to it", "missed", "over the baseline's"]
    print_table(["task", "arm", "seeds", *times, "final reward", "less the baseline's", "perplexity"], scores)
    sums = ["summed gain over the held-out gain", "within 25%", "steps with a gain"]
    print_table(["task", "arm", *sums, "sums that cover", "parts that cover"], gains)
    if paths:
        print_table(["task", "arm", "seed", "batch", "limit", "trainers", "rate"], settings)


def timing(task: str, seed: int = 100) -> None:
    """Compare the ground's throughput with the plain simulator's on like lengths, for a model that stands still."""
    from trimtab.proving.run import prove_fixed

    scenario = Task.named(task).scenario
    still = scenario.model_copy(update={"learner": scenario.learner.model_copy(update=STANDING_STILL)})
    start = scenario.starting_knobs()
    slots = scenario.limits().slots
    rows = []
    for knobs in (start, start._replace(trainers=slots - 1), start._replace(trainers=slots, lending=1)):
        run = prove_fixed(still, knobs, seed)
        real = run["groups"]["trained"] / run["wall_s"]
        drawn = groups_per_s(scenario, curve_of(run), knobs, run["steps"])
        rows.append([knobs.trainers, run["steps"], real, drawn, real / drawn])
    print_table(["trainers", "steps", "groups a second", "in the plain simulator", "ratio"], rows)


def scored_seeds(task: Task) -> list[int]:
    return list(range(3 if task.is_pretrained else 5))


def key_of(task: Task, arm: str) -> Record:
    best = task.records(sweep=True)[-1]["best"]
    if arm in BASELINES:
        return best[arm]
    if arm == "default":
        return {"policy": "default", "rate": task.rate}
    return {"policy": "autopilot", "rate": rounded_rate(best["swept"]["rate"] * AUTOPILOT_FACTORS[arm])}


def _stored(task: Task, arm: str, seeds: list[int]) -> list[Record]:
    key = key_of(task, arm)
    return [run for seed in seeds for run in task.records(seed=seed, **key)[-1:]]


def _score_rows(task: Task, arms: dict[str, list[Record]]) -> Iterator[list[Any]]:
    """`default` is compared with the best at the job's rate, seed by seed.

    `autopilot` is compared with the faster of both baselines, as the sweep's winner may have been lucky on its seeds.
    """
    found = task.records(sweep=True)[-1]
    for arm, runs in arms.items():
        if not runs:
            continue
        target = target_for(found, arm)
        missed = sum(hours_to(target, curve_of(run)) is None for run in runs)
        rivals = [arms[name] for name in (["job-rate"] if arm == "default" else BASELINES) if arms[name]]
        baseline = {run["seed"]: run for run in min(rivals, key=partial(mean_hours, task, target), default=[])}
        pairs = [(run, baseline[run["seed"]]) for run in runs if arm not in BASELINES and run["seed"] in baseline]
        ratios = [task.hours_to(target, ours) / task.hours_to(target, theirs) for ours, theirs in pairs]
        extrapolated = any(hours_to(target, curve_of(run)) is None for pair in pairs for run in pair)
        perplexities = [run["perplexity"] for run in runs if "perplexity" in run]
        outdated = any(run.get("controller", controller_digest()) != controller_digest() for run in runs)
        yield [
            task.folder.name,
            f"{arm}*" if outdated else arm,
            len(runs),
            target,
            f"{60 * mean_hours(task, target, runs):.1f}",
            missed,
            f"{geometric_mean(ratios):.2f}{'?' if extrapolated else ''}" if pairs else "",
            mean_final(runs),
            f"{fmean(final_of(ours) - final_of(theirs) for ours, theirs in pairs):+.3f}" if pairs else "",
            " to ".join(f"{fmean(each[at] for each in perplexities):.1f}" for at in ("start", "end") if perplexities),
        ]


def mean_hours(task: Task, target: float, runs: list[Record]) -> float:
    return geometric_mean(task.hours_to(target, run) for run in runs)


def swept_target(task: Task) -> float:
    return target_for(task.records(sweep=True)[-1], "swept")


def mean_final(runs: list[Record]) -> float:
    return fmean(map(final_of, runs))


def target_for(found: Record, arm: str) -> float:
    target = target_of(found["start"], found["best_reward"])
    if arm in ("job-rate", "default"):
        return reachable_target(target, found["start"], found["job_rate_reward"])
    return target


def final_of(run: Record) -> float:
    return curve_of(run)[-1].reward


def _gain_cells(runs: list[Record]) -> list[str]:
    curves = list(map(curve_of, runs))
    ratios = [(curve[-1].whole_gain or 0) / (curve[-1].reward - curve[0].reward or math.inf) for curve in curves]
    wholes, parts = (list(chain(*each)) for each in zip(*map(_covered, curves), strict=True))
    return [
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        _count([abs(ratio - 1) <= 0.25 for ratio in ratios]),
        f"{fmean(curve[-1].steps_with_gain / max(1, curve[-1].steps) for curve in curves):.0%}",
        _count(wholes),
        _count(parts),
    ]


def _count(answers: list[bool]) -> str:
    return f"{sum(answers)} of {len(answers)}"


def _covered(curve: list[Point]) -> tuple[list[bool], list[bool]]:
    """Two kinds of 95% interval are checked, each widened by the error of the held-out reward.

    One is of the run's whole gain at each evaluation. The other is of the measured gain since the evaluation before,
    unless a gap lies between them.
    """
    start = curve[0].reward
    wholes = []
    parts = []
    for before, after in pairwise(curve):
        if after.whole_gain is not None and after.whole_gain_error is not None:
            miss = after.whole_gain - (after.reward - start)
            wholes.append(abs(miss) <= NORMAL_QUANTILE_95 * math.hypot(after.whole_gain_error, after.rise_error))
        if after.steps_with_gain > before.steps_with_gain and after.bridged_steps == before.bridged_steps:
            miss = (after.gain - before.gain) - (after.reward - before.reward)
            variance = max(0.0, after.gain_error**2 - before.gain_error**2) + after.change_error**2
            parts.append(abs(miss) <= NORMAL_QUANTILE_95 * math.sqrt(variance))
    return wholes, parts


def _path_cells(run: Record) -> list[str]:
    path = [point.settings for point in curve_of(run) if point.settings]
    knobs = [" ".join(f"{each[key]:g}" for each in path) for key in ("batch_groups", "max_staleness", "trainers")]
    return [*knobs, " ".join(f"{each['learning_rate']:.1e}" for each in path)]


if __name__ == "__main__":
    run_command(__doc__, sweep, score, table, timing)
