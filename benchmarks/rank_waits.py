"""How long the trainer's ranks wait for each other (simulated): `python -m benchmarks.rank_waits MLENERGY_HIST_CSV`.

Lengths are drawn from ML.ENERGY's histograms of Qwen3-8B's responses. A pass lasts as long as its slowest rank, and a
sequence costs that model's FLOPs, attention included. Each step is cut into two halves, as when it measures noise.
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.command_line import run_command
from benchmarks.tables import print_table
from trainer.packing import plan_micro_batches
from trimtab.config.profile import load_profile

PROMPT_TOKENS = 300
GROUP_SIZE = 8
BUDGET_TOKENS = 4096
STEPS = 20


def waiting_share(histogram: pd.DataFrame, ranks: int, batch_groups: int) -> float:
    shape = load_profile("h100-qwen3-8b").memory.shape
    rng = np.random.default_rng(0)
    attention_share = shape.layers * shape.heads * shape.head_dim / shape.parameters
    busy = elapsed = 0.0
    for _ in range(2 * STEPS):
        chances = histogram["count"] / histogram["count"].sum()
        bins = histogram.iloc[rng.choice(len(histogram), batch_groups // 2 * GROUP_SIZE, p=chances)]
        lengths = PROMPT_TOKENS + rng.uniform(bins["lo"], bins["hi"]).astype(int)
        costs = lengths * (1 + attention_share * lengths)
        plans = plan_micro_batches(lengths.reshape(-1, GROUP_SIZE).tolist(), ranks, BUDGET_TOKENS, False)
        passes = np.array([[costs[batch].sum() for batch in plan] for plan in plans])
        busy += passes.mean(axis=0).sum()
        elapsed += passes.max(axis=0).sum()
    return 1 - busy / elapsed


def main(mlenergy_hist_csv: Path) -> None:
    tasks = pd.read_csv(mlenergy_hist_csv).query("model == 'Qwen/Qwen3-8B'").groupby("task")
    rows = [
        [task, batch, *(f"{waiting_share(histogram, ranks, batch):.1%}" for ranks in (4, 16, 64))]
        for (task, histogram), batch in product(tasks, (32, 96))
    ]
    print_table(["lengths", "groups", "4 ranks", "16 ranks", "64 ranks"], rows)


if __name__ == "__main__":
    run_command(__doc__, main)
