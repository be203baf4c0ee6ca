"""`TrimtabCallback` on TRL's real `GRPOTrainer`: `python -m benchmarks.steering FOLDER`.

Each run trains the quickstart's model to a reward of 0.8, on one core. Finished runs in FOLDER are kept and reused.
Run nothing else on the machine meanwhile.
"""

import json
import os
import runpy
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table

QUICKSTART = EXAMPLES / "quickstart"
GROUP_SIZE = 8
GENERATION_GROUPS = 4
WINDOW_GROUPS = 64
TARGET = 0.8
LONGEST_S = 200
SEEDS = range(3)
SWEEP_SEED = 99


class Start(NamedTuple):
    learning_rate: float
    batch_groups: int


SWEEP = [Start(rate, batch) for rate in (1e-4, 2e-4, 4e-4) for batch in (4, 8, 16)]
POOR = {"the quickstart's rate": Start(2e-5, 8), "a batch that is too large": Start(2e-4, 64)}


def train(out: Path, start: Start, policy: str | None, seed: int) -> float:
    """Return the seconds from the call of `train` to the target, or `LONGEST_S`."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from trimtab.integrations.trl import TrimtabCallback

    score = runpy.run_path(str(QUICKSTART / "rewards.py"))["score"]
    rewards: list[float] = []
    window = WINDOW_GROUPS * GROUP_SIZE

    def reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
        rewards.extend(map(score, completions, answer))
        return rewards[-len(completions) :]

    class Stop(TrainerCallback):
        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            reached = len(rewards) >= window and fmean(rewards[-window:]) >= TARGET
            control.should_training_stop |= reached or time.monotonic() - began > LONGEST_S

    config = GRPOConfig(
        str(out),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        num_generations=GROUP_SIZE,
        max_completion_length=64,
        per_device_train_batch_size=GENERATION_GROUPS * GROUP_SIZE,
        steps_per_generation=1,
        gradient_accumulation_steps=start.batch_groups // GENERATION_GROUPS,
        learning_rate=start.learning_rate,
        lr_scheduler_type="constant",
        num_train_epochs=20,
        seed=seed,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list([json.loads(line) for line in (QUICKSTART / "train.jsonl").read_text().splitlines()])
    steering = [TrimtabCallback(policy, run_folder=out / "run", quiet=True)] if policy else []
    trainer = GRPOTrainer(str(QUICKSTART / "model"), reward, config, data, callbacks=[Stop(), *steering])
    began = time.monotonic()
    trainer.train()
    return min(time.monotonic() - began, LONGEST_S)


def seconds(folder: Path, start: Start, policy: str | None, seed: int) -> float:
    out = folder / f"{start.learning_rate:g}-{start.batch_groups}-{policy or 'plain'}-seed{seed}"
    result = out / "seconds.json"
    if not result.exists():
        result.write_text(json.dumps(train(out, start, policy, seed)))
    return float(json.loads(result.read_text()))


def main(folder: Path) -> None:
    """The good start is the best of a sweep, on a seed of its own."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        swept = {start: pool.submit(seconds, folder, start, None, SWEEP_SEED) for start in SWEEP}
        starts = {"the sweep's best": min(SWEEP, key=lambda start: swept[start].result())} | POOR
        runs = {
            (name, policy): [pool.submit(seconds, folder, start, policy, seed) for seed in SEEDS]
            for name, start in starts.items()
            for policy in (None, "default", "autopilot")
        }
        times = {key: [run.result() for run in each] for key, each in runs.items()}
    rows = []
    for (name, policy), each in times.items():
        start = starts[name]
        speed = geometric_mean(times[name, None]) / geometric_mean(each)
        rows.append([name, f"{start.learning_rate:g}", start.batch_groups, policy or "none", *each, speed])
    print_table(["start", "rate", "batch", "policy", *(f"seed {seed}" for seed in SEEDS), "speed"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
