"""Real runs of the quickstart's task on CPU slots: `python -m benchmarks.real_runs PART FOLDER`.

PART is `splits`, `prediction`, `bubble` or `goodput`. Finished runs in FOLDER are kept and reused. Run nothing else
on the machine meanwhile. Times are on the run's own clock, which starts once the workers are up.
"""

import sys
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

import trimtab
from benchmarks.steady_state import POOL_MODES, colocated_policy
from benchmarks.tables import print_table
from controller.policy import Policy
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import as_toml
from trimtab.config.shipped import shipped_folder
from trimtab.records.run_folder import read_run
from trimtab.simulation.calibration.run import scenario_of_run
from trimtab.simulation.outlook import stretches_of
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

Steps = list[dict[str, Any]]


def run(folder: Path, name: str, policy: Policy, **overrides: Any) -> Steps:
    out = folder / name
    if not out.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.toml").write_text(as_toml(policy))
        keys = TASK | {key.replace("__", "."): value for key, value in overrides.items()}
        trimtab.run(
            shipped_folder("examples") / "quickstart/job.toml", policy=folder / f"{name}.toml", out=out, overrides=keys
        )
    return read_run(out)[1]


def static(**sections: dict[str, Any]) -> Policy:
    return Policy.model_validate(load_policy("static").model_dump() | sections)


def fixed_split(folder: Path, trainers: int, seed: int) -> Steps:
    return run(folder, f"fixed-{trainers}-seed{seed}", static(), start__trainers=trainers, train__seed=seed)


def splits(folder: Path) -> None:
    """Time to the target reward. The settings take turns, so that a slow spell of the machine hits them all."""
    runs: dict[str, list[Steps]] = {}
    for seed in SEEDS:
        for name in ("default", "sync"):
            steps = run(folder, f"{name}-seed{seed}", load_policy(name), start__trainers=WORST_SPLIT, train__seed=seed)
            runs.setdefault(f"`{name}`", []).append(steps)
        for trainers in (1, 2, 3):
            runs.setdefault(f"fixed {trainers}:{4 - trainers}", []).append(fixed_split(folder, trainers, seed))
    rows = []
    for name, each in runs.items():
        seconds, groups = [steps[-1]["time_s"] for steps in each], [_groups(steps) for steps in each]
        spread, reward = f"{min(seconds):.1f} to {max(seconds):.1f}", median(map(_final_reward, each))
        rows.append([name, f"{median(seconds):.1f}", spread, median(groups), reward])
    print_table(["setting", "median seconds", "range", "median groups", "final reward"], rows)


def prediction(folder: Path) -> None:
    """Calibrates on one run, whose script visits two splits, and simulates others from it."""
    script = [{"step": 15, "batch_groups": 24}, {"step": 25, "trainers": 2}, {"step": 40, "batch_groups": 8}]
    run(folder, "calibration", static(script=script), start__trainers=1, train__seed=99)
    scenario = scenario_of_run(folder / "calibration")[0]
    real = {(trainers, 16): [fixed_split(folder, trainers, seed) for seed in SEEDS] for trainers in (1, 2, 3)}
    for trainers, batch in ((1, 6), (2, 40)):
        policy = static(batch_groups={"mode": "pinned", "value": batch})
        real[trainers, batch] = [run(folder, f"fixed-{trainers}-batch{batch}", policy, start__trainers=trainers)]
    rows = []
    for (trainers, batch), runs in real.items():
        start = scenario.start.model_copy(update={"trainers": trainers})
        simulated = Records()
        simulate(
            scenario.model_copy(update={"start": start}),
            static(batch_groups={"mode": "pinned", "value": batch}),
            0,
            [simulated],
        )
        speed, lag = median(map(_tokens_per_s, runs)), median(map(_lag, runs))
        error = f"{_tokens_per_s(simulated.steps) / speed - 1:+.0%}"
        rows.append(
            [
                f"{trainers}:{4 - trainers}",
                batch,
                round(speed),
                round(_tokens_per_s(simulated.steps)),
                error,
                f"{lag:.2f}",
                f"{_lag(simulated.steps):.2f}",
            ]
        )
    print_table(["split", "batch", "tokens/s measured", "predicted", "error", "lag measured", "predicted"], rows)


def bubble(folder: Path) -> None:
    """All slots alternate. A batch just fills the seats, as in a plain synchronous run."""
    rows = []
    for name, limit, batching in POOL_MODES:
        policy = colocated_policy(batching)
        steps = run(folder, f"bubble-{name}", policy, start__max_staleness=limit, train__max_groups=256)
        summary, prompts = read_run(folder / f"bubble-{name}")[0], {row for step in steps for row in step["prompt_ids"]}
        speed = round(_tokens_per_s(steps))
        rows.append([name, summary["bubble_ratio"], speed, len(prompts), summary["groups"]["dropped"]])
    print_table(["batching", "bubble ratio", "trained tokens/s", "prompts trained", "groups restarted"], rows)


def goodput(folder: Path) -> None:
    """Steps to reward 0.8, against the model as calibrated on the first run. Speed plays no part, so no cap is set."""
    rows = []
    for batch, limit in ((16, 4), (16, 0), (4, 0)):
        policy = static(batch_groups={"mode": "pinned", "value": batch})
        keys = {"cluster__slots": 2, "start__trainers": 1, "start__max_staleness": limit, "start__concurrency": 128}
        runs = [
            run(folder, f"steps-{batch}-{limit}-seed{seed}", policy, train__seed=seed, train__target_reward=0.8, **keys)
            for seed in (0, 1)
        ]
        measured, lag = fmean(map(len, runs)), fmean(map(_lag, runs))
        predicted = sum(
            stretch.progress / stretch.truth.learning.progress(np.array([float(batch)]), np.array([lag]))[0]
            for stretch in stretches_of(scenario_of_run(folder / "steps-16-4-seed0")[0])
        )
        error = f"{predicted / measured - 1:+.0%}"
        rows.append([batch, limit, f"{lag:.1f}", ", ".join(str(len(steps)) for steps in runs), round(predicted), error])
    print_table(["batch", "limit", "mean lag", "steps measured", "predicted", "error"], rows)


def _final_reward(steps: Steps) -> float:
    rewards = [step["reward_mean"] for step in steps for _ in range(step["groups"])]
    return fmean(rewards[-128:])


def _groups(steps: Steps) -> int:
    return sum(step["groups"] for step in steps)


def _tokens_per_s(steps: Steps) -> float:
    return sum(sum(map(sum, step["response_tokens"])) for step in steps) / steps[-1]["time_s"]


def _lag(steps: Steps) -> float:
    return fmean(step["staleness_mean"] for step in steps)


if __name__ == "__main__":
    {part.__name__: part for part in (splits, prediction, bubble, goodput)}[sys.argv[1]](Path(sys.argv[2]))
