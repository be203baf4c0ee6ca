"""Real runs of the quickstart's task on CPU slots: `python -m benchmarks.real_runs PART FOLDER`.

PART is `splits`, `prediction`, `bubble` or `goodput`. Finished runs in FOLDER are kept and reused. Run nothing else
on the machine meanwhile. Times are on the run's own clock, which starts once the workers are up.
"""

from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES, Run, colocated_policy, run_once, static_policy, trained_tokens
from benchmarks.steady_state import POOL_MODES
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import as_toml
from trimtab.records.step_record import StepRecord
from trimtab.simulation.calibration.run import scenario_of_run
from trimtab.simulation.planning.outlook import stretches_of
from trimtab.simulation.records import Records
from trimtab.simulation.simulate import simulate

SEEDS = range(3)
TASK = {
    "train.learning_rate": 3e-5,
    "train.target_reward": 0.9,
    "train.max_groups": 4000,
    "start.batch_groups": 16,
    "start.max_staleness": 4,
    "start.concurrency": 32,
}
WORST_SPLIT = 3

Steps = list[StepRecord]


def run(folder: Path, name: str, policy: Policy, keys: dict[str, Any]) -> Run:
    folder.mkdir(parents=True, exist_ok=True)
    policy_file = folder / f"{name}.toml"
    policy_file.write_text(as_toml(policy))
    return run_once(EXAMPLES / "quickstart/job.toml", folder / name, TASK | keys, policy=policy_file)


def pinned_batch(groups: int) -> Policy:
    return static_policy(batch_groups={"mode": "pinned", "value": groups})


def fixed_split(folder: Path, trainers: int, seed: int) -> Steps:
    keys = {"start.trainers": trainers, "train.seed": seed}
    return run(folder, f"fixed-{trainers}-seed{seed}", static_policy(), keys).steps


def splits(folder: Path) -> None:
    """Time to the target reward. The settings take turns, so that a slow spell of the machine hits them all."""
    runs: dict[str, list[Steps]] = {}
    for seed in SEEDS:
        for name in ("default", "sync"):
            keys = {"start.trainers": WORST_SPLIT, "train.seed": seed}
            steps = run(folder, f"{name}-seed{seed}", load_policy(name), keys).steps
            runs.setdefault(f"`{name}`", []).append(steps)
        for trainers in (1, 2, 3):
            runs.setdefault(f"fixed {trainers}:{4 - trainers}", []).append(fixed_split(folder, trainers, seed))
    rows = []
    for name, each in runs.items():
        seconds = [steps[-1].time_s for steps in each]
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        rows.append(
            [name, f"{median(seconds):.1f}", spread, median(map(_groups, each)), median(map(_final_reward, each))]
        )
    print_table(["setting", "median seconds", "range", "median groups", "final reward"], rows)


def prediction(folder: Path) -> None:
    """Calibrates on one run, whose script visits two splits, and simulates others from it."""
    script = [{"step": 15, "batch_groups": 24}, {"step": 25, "trainers": 2}, {"step": 40, "batch_groups": 8}]
    run(folder, "calibration", static_policy(script=script), {"start.trainers": 1, "train.seed": 99})
    scenario = scenario_of_run(folder / "calibration")[0]
    real = {(trainers, 16): [fixed_split(folder, trainers, seed) for seed in SEEDS] for trainers in (1, 2, 3)}
    for trainers, batch in ((1, 6), (2, 40)):
        name = f"fixed-{trainers}-batch{batch}"
        real[trainers, batch] = [run(folder, name, pinned_batch(batch), {"start.trainers": trainers}).steps]
    rows = []
    for (trainers, batch), runs in real.items():
        start = scenario.start.model_copy(update={"trainers": trainers})
        records = Records()
        simulate(scenario.model_copy(update={"start": start}), pinned_batch(batch), 0, [records])
        simulated = records.steps
        measured = median(map(_tokens_per_s, runs))
        predicted = _tokens_per_s(simulated)
        speeds = [round(measured), round(predicted), f"{predicted / measured - 1:+.0%}"]
        lags = [f"{median(map(_lag, runs)):.2f}", f"{_lag(simulated):.2f}"]
        rows.append([f"{trainers}:{4 - trainers}", batch, *speeds, *lags])
    print_table(["split", "batch", "tokens/s measured", "predicted", "error", "lag measured", "predicted"], rows)


def bubble(folder: Path) -> None:
    """All slots alternate. A batch just fills the seats, as in a plain synchronous run."""
    rows = []
    for name, limit, batching in POOL_MODES:
        keys = {"start.max_staleness": limit, "train.max_groups": 256}
        summary, steps = run(folder, f"bubble-{name}", colocated_policy(batching), keys)
        prompts = {row for step in steps for row in step.prompt_ids}
        speed = round(_tokens_per_s(steps))
        rows.append([name, summary["bubble_ratio"], speed, len(prompts), summary["groups"]["dropped"]])
    print_table(["batching", "bubble ratio", "trained tokens/s", "prompts trained", "groups restarted"], rows)


def goodput(folder: Path) -> None:
    """Steps to reward 0.8, against the model as calibrated on the first run. Speed plays no part, so no cap is set."""
    rows = []
    for batch, limit in ((16, 4), (16, 0), (4, 0)):
        keys = {"cluster.slots": 2, "start.trainers": 1, "start.max_staleness": limit, "start.concurrency": 128}
        keys |= {"train.target_reward": 0.8}
        runs = [
            run(folder, f"steps-{batch}-{limit}-seed{seed}", pinned_batch(batch), keys | {"train.seed": seed}).steps
            for seed in (0, 1)
        ]
        measured = fmean(map(len, runs))
        lag = fmean(map(_lag, runs))
        predicted = sum(
            stretch.progress / stretch.truth.learning.progress(np.array([float(batch)]), np.array([lag]))[0]
            for stretch in stretches_of(scenario_of_run(folder / "steps-16-4-seed0")[0])
        )
        error = f"{predicted / measured - 1:+.0%}"
        rows.append([batch, limit, f"{lag:.1f}", ", ".join(str(len(steps)) for steps in runs), round(predicted), error])
    print_table(["batch", "limit", "mean lag", "steps measured", "predicted", "error"], rows)


def _final_reward(steps: Steps) -> float:
    rewards = [step.reward_mean for step in steps for _ in range(step.groups)]
    return fmean(rewards[-128:])


def _groups(steps: Steps) -> int:
    return sum(step.groups for step in steps)


def _tokens_per_s(steps: Steps) -> float:
    return trained_tokens(steps) / steps[-1].time_s


def _lag(steps: Steps) -> float:
    return fmean(step.staleness_mean for step in steps)


if __name__ == "__main__":
    run_command(__doc__, splits, prediction, bubble, goodput)
