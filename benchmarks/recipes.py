"""The recipes, measured: `python -m benchmarks.recipes PART FOLDER`. Finished runs in FOLDER are kept and reused.

PART is `presets`, `against_trl` or `skipping`. The part `replay` takes a CSV file of pass rates in place of FOLDER.
"""

import csv
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

import pandas as pd

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, run_once, steps_of
from benchmarks.tables import print_table
from trimtab.config.algorithm import PRESETS
from trimtab.live.prompts.history import PromptHistory
from trimtab.records.step_record import StepRecord

QUICKSTART = EXAMPLES / "quickstart/job.toml"
SHORT_ANSWERS = EXAMPLES / "short-answers/job.toml"
QUICKSTART_KEYS = {"cluster.slots": 2, "train.learning_rate": 1e-4}
SEEDS = range(3)
CURVE_STEPS = 8
STEPS_A_POINT = 2


def presets(folder: Path) -> None:
    """Train the quickstart to a reward of 0.85 with each preset."""
    recipes = {preset: {"algorithm.preset": preset} for preset in PRESETS}
    recipes["gspo-decoupled"] = {"algorithm.preset": "gspo", "algorithm.ratio_against": "trainer"}
    rows = []
    for name, recipe in recipes.items():
        summary, steps = run_once(QUICKSTART, folder / name, QUICKSTART_KEYS | recipe | {"train.target_reward": 0.85})
        rewards = f"{summary['reward_first']:.2f} to {summary['reward_last']:.2f}"
        lag = fmean(step.staleness_mean for step in steps)
        clipped = fmean(step.masked_share or 0 for step in steps)
        rows.append([f"`{name}`", rewards, summary["groups"]["trained"], f"{lag:.1f}", f"{clipped:.1%}"])
    print_table(["preset", "reward", "groups", "mean lag", "tokens clipped"], rows)


def against_trl(folder: Path) -> None:
    """Compare the reward curves of GRPO with no lag.

    Speed plays no part, so the two frameworks run side by side, on a core each.
    """
    shared = {"algorithm.preset": "grpo", "start.batch_groups": 4, "train.max_groups": 4 * CURVE_STEPS}

    def ours(seed: int) -> list[StepRecord]:
        keys = {"cluster.slots": 1, "start.max_staleness": 0, "train.keep_checkpoints": 0, "train.seed": seed}
        as_trl = {"model.dtype": "float32"}  # the job would take bfloat16 on a CPU that has it
        return run_once(SHORT_ANSWERS, folder / f"ours-{seed}", shared | keys | as_trl, policy="static").steps

    def theirs(seed: int) -> list[StepRecord]:
        out = folder / f"trl-{seed}"
        if not out.exists():
            keys = [f"{key}={value}" for key, value in (shared | {"train.seed": seed}).items()]
            command = [sys.executable, "-m", "benchmarks.trl_run", SHORT_ANSWERS, out, "float32-sdpa-by-32", *keys]
            subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return steps_of(out)

    with ThreadPoolExecutor(2) as pool:
        sides = list(pool.map(lambda side: [side(seed) for seed in SEEDS], (ours, theirs)))
    rows = []
    for first in range(0, CURVE_STEPS, STEPS_A_POINT):
        last = first + STEPS_A_POINT
        row = [f"{first + 1} to {last}"]
        for runs in sides:
            means = [fmean(step.reward_mean for step in steps[first:last]) for steps in runs]
            row.append(f"{fmean(means):.2f} ({stdev(means):.2f})")
        rows.append(row)
    print_table(["steps", "Trimtab", "TRL"], rows)


def replay(pass_rates_csv: Path) -> None:
    """Apply `data.skip_equal_prompts` to recorded pass rates. The rule was chosen on the file's even rows alone.

    A skipped group's result is hidden from the history. A group is useful if its rewards differ.
    """
    with pass_rates_csv.open() as file:
        correct = [list(map(int, line["correct_of_8_by_epoch"].split())) for line in csv.DictReader(file)]
    rows = []
    for name, prompts in (("even", correct[::2]), ("odd", correct[1::2])):
        turns = pd.DataFrame(turn for seed in SEEDS for turn in _replayed(prompts, seed))
        for epochs in (2, 5, 10, turns.epoch.max()):
            every = turns[turns.epoch <= epochs]
            taken = every[~every.skipped]
            truth = every.groupby("epoch").reward.mean()
            errors = every.groupby("epoch").counted.mean() - truth, taken.groupby("epoch").reward.mean() - truth
            useful = taken.useful.mean() / every.useful.mean(), taken.useful.sum() / every.useful.sum()
            rows.append([name, epochs, *useful, *(error.abs().max() for error in errors)])
    useful_columns = ["useful groups a rollout, over no skipping", "share of the useful ones kept"]
    print_table(["rows", "epochs", *useful_columns, "worst epoch's error in the reward", "without stand-ins"], rows)


def _replayed(prompts: list[list[int]], seed: int) -> Iterator[dict[str, float]]:
    history = PromptHistory(seed)
    for epoch, counts in enumerate(zip(*prompts, strict=False), 1):
        for row in random.Random(epoch).sample(range(len(counts)), len(counts)):
            reward = counts[row] / 8
            useful = 0 < reward < 1
            if skipped := history.skips(row):
                [counted] = history.stand_ins([row])
            else:
                history.add(row, not useful, counted := reward)
            yield {"epoch": epoch, "skipped": skipped, "useful": useful, "reward": reward, "counted": counted}


def skipping(folder: Path) -> None:
    """Train 25 epochs' worth of groups on the quickstart's first 64 prompts, with and without skipping."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = QUICKSTART.with_name("train.jsonl").read_text().splitlines(keepends=True)
    data = folder.resolve() / "few.jsonl"
    data.write_text("".join(lines[:64]))
    shared = QUICKSTART_KEYS | {"data.path": data, "train.max_groups": 1600}
    shared |= {"eval.path": data, "eval.samples": 8, "eval.every_steps": 10**6}
    rows = []
    for seed in SEEDS[:2]:
        for skips in (False, True):
            keys = shared | {"train.seed": seed, "data.skip_equal_prompts": skips}
            run = run_once(QUICKSTART, folder / f"skip-{skips}-{seed}", keys, policy="static")
            skipped = run.summary["groups"].get("passed_over", 0)
            with_gradient = sum(step.groups - step.skipped_groups for step in run.steps)
            rows.append([seed, skips, skipped, with_gradient, run.summary["eval_reward_last"], f"{run.seconds:.0f}"])
    header = ["seed", "skipping", "prompts skipped", "groups with a gradient", "final reward on all 64", "seconds"]
    print_table(header, rows)


if __name__ == "__main__":
    run_command(__doc__, presets, against_trl, replay, skipping)
