"""`TrimtabCallback` on TRL's real `GRPOTrainer`, under FSDP2 on two ranks: `python -m benchmarks.steering FOLDER`.

Each run trains the quickstart's model to a reward of 0.8, with a core for each rank. Finished runs in FOLDER are kept
and reused. Run nothing else on the machine meanwhile.
"""

import json
import os
import runpy
import tempfile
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
RANKS = 2
GROUP_SIZE = 8
GENERATION_GROUPS = 4
WINDOW_GROUPS = 64
TARGET = 0.8
LONGEST_S = 90
SEEDS = range(4)
SWEEP_SEED = 99


class Start(NamedTuple):
    learning_rate: float
    batch_groups: int


SWEEP = [Start(rate, batch) for rate in (1e-4, 2e-4, 4e-4) for batch in (4, 8, 16)]
POOR = {"the quickstart's rate": Start(2e-5, 8), "a batch that is too large": Start(2e-4, 64)}


def train(out: Path, start: Start, policy: str | None, seed: int) -> tuple[float, int]:
    """Return the seconds from the call of `train` to the target, or `LONGEST_S`, and the groups trained on."""
    from accelerate.utils import broadcast_object_list, gather_object
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks import fsdp_on_cpu
    from trimtab.integrations.trl import TrimtabCallback

    score = runpy.run_path(str(QUICKSTART / "rewards.py"))["score"]
    rewards: list[float] = []
    window = WINDOW_GROUPS * GROUP_SIZE

    def reward(completions: list[str], answer: list[str], **_: Any) -> list[float]:
        own = list(map(score, completions, answer))
        rewards.extend(gather_object(own))
        return own

    class Stop(TrainerCallback):
        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            reached = len(rewards) >= window and fmean(rewards[-window:]) >= TARGET
            control.should_training_stop |= broadcast_object_list([reached or time.monotonic() - began > LONGEST_S])[0]

    config = GRPOConfig(
        str(out),
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        num_generations=GROUP_SIZE,
        max_completion_length=64,
        per_device_train_batch_size=GENERATION_GROUPS * GROUP_SIZE // RANKS,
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
        **fsdp_on_cpu.arguments(version=2, reshard_after_forward=False),  # or each token would gather the weights
    )
    data = Dataset.from_list([json.loads(line) for line in (QUICKSTART / "train.jsonl").read_text().splitlines()])
    steering = [TrimtabCallback(policy, run_folder=out / "run", quiet=True)] if policy else []
    trainer = GRPOTrainer(str(QUICKSTART / "model"), reward, config, data, callbacks=[Stop(), *steering])
    began = time.monotonic()
    trainer.train()
    return min(time.monotonic() - began, LONGEST_S), len(rewards) // GROUP_SIZE


def on_rank(rank: int, folder: Path, rendezvous_file: str) -> list[list[Any]]:
    """Both ranks make the same runs. The good start is the best of a sweep, on a seed of its own."""
    from accelerate.utils import broadcast_object_list

    from benchmarks import fsdp_on_cpu

    def run(start: Start, policy: str | None, seed: int) -> tuple[float, int]:
        out = folder / f"{start.learning_rate:g}-{start.batch_groups}-{policy or 'plain'}-seed{seed}"
        file = out / "result.json"
        (result,) = broadcast_object_list([json.loads(file.read_text()) if file.exists() else None])
        if not result:
            (result,) = broadcast_object_list([train(out, start, policy, seed)])
            if not rank:
                out.mkdir(parents=True, exist_ok=True)
                file.write_text(json.dumps(result))
        return result

    fsdp_on_cpu.join(rank, RANKS, rendezvous_file)
    best = min(SWEEP, key=lambda start: run(start, None, SWEEP_SEED))
    rows = []
    for name, start in ({"the sweep's best": best} | POOR).items():
        policies = None, "default", "autopilot"
        runs = {(policy, seed): run(start, policy, seed) for seed in SEEDS for policy in policies}
        plain_s = geometric_mean(runs[None, seed][0] for seed in SEEDS)
        for policy in policies:
            times, groups = zip(*(runs[policy, seed] for seed in SEEDS), strict=True)
            figures = *times, plain_s / geometric_mean(times), 1000 * sum(times) / sum(groups)
            rows.append([name, f"{start.learning_rate:g}", start.batch_groups, policy or "none", *figures])
    return rows


def main(folder: Path) -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(RANKS, get_context("spawn")) as pool:
        rows, _ = pool.map(on_rank, range(RANKS), [folder] * RANKS, [f"{scratch}/rendezvous"] * RANKS)
    seeds = (f"seed {seed}" for seed in SEEDS)
    print_table(["start", "rate", "batch", "policy", *seeds, "speed", "ms a group"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
