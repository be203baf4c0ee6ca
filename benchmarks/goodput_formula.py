"""Tests the goodput formula on real learning: `python -m benchmarks.goodput_formula MLPERF_GRPO_CSV`.

The formula says that the steps to a target go as `1 + phi / B`, and that lag can only add to them.
"""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from benchmarks.command_line import run_command
from benchmarks.real_learner import TASKS, scenario_of
from benchmarks.tables import print_table
from controller.model.goodput import ideal_rate_scale
from trimtab.simulation.learning.student import Student
from trimtab.simulation.learning.tasks import task_named

SEEDS = range(10)
USUAL_BATCH = 64
USUAL_LAG = 2
OTHER_BATCHES = (16, 32, 128, 256)
OTHER_LAGS = (0, 8)
MOST_STEPS = 600


def steps_to_target(task: str, batch: int, lag: int) -> float:
    """The mean over the seeds, with the job's rate scaled for the batch. Every token has the same lag."""
    scenario = scenario_of(task)
    learner = scenario.learner
    assert learner
    scale = ideal_rate_scale(scenario.phase[0].noise_scale_groups, scenario.start.batch_groups, float(batch))
    counts = []
    for seed in SEEDS:
        student = Student(task_named(learner.task), seed, lag)
        steps = 0
        shape = batch, scenario.group_size, student.task.difficulty.tokens
        while student.held_out_reward < learner.target_reward and steps < MOST_STEPS:
            student.step(np.full(shape, min(steps, lag)), scale * learner.learning_rate)
            steps += 1
        counts.append(steps)
    return geometric_mean(counts)


def row_for(task: str) -> list[str]:
    usual = steps_to_target(task, USUAL_BATCH, USUAL_LAG)
    noise = scenario_of(task).phase[0].noise_scale_groups
    predicted = {batch: usual * (1 + noise / batch) / (1 + noise / USUAL_BATCH) for batch in OTHER_BATCHES}
    batches = [f"{steps_to_target(task, batch, USUAL_LAG):.0f} ({steps:.0f})" for batch, steps in predicted.items()]
    return [task, f"{usual:.0f}", *batches, *(f"{steps_to_target(task, USUAL_BATCH, lag):.0f}" for lag in OTHER_LAGS)]


def mlperf(path: Path) -> None:
    runs = pd.read_csv(path)
    groups = runs.batch_rollouts / runs.group_size
    slope, fewest = np.polyfit(1 / groups, runs.steps_to_target, 1)
    print(f"MLPerf: steps = {fewest:.1f} x (1 + {slope / fewest:.0f} / groups)")
    fitted = (fewest + slope / groups).round(1)
    print_table(["groups", "steps", "fitted"], zip(groups.astype(int), runs.steps_to_target, fitted, strict=True))


def main(mlperf_grpo_csv: Path) -> None:
    mlperf(mlperf_grpo_csv)
    others = [*(f"batch {batch}" for batch in OTHER_BATCHES), *(f"lag {lag}" for lag in OTHER_LAGS)]
    print_table(["task", f"batch {USUAL_BATCH}, lag {USUAL_LAG}", *others], map(row_for, TASKS))


if __name__ == "__main__":
    run_command(__doc__, main)
