"""The model and the simulator against published measurements: `python -m benchmarks.published_data DATA_FOLDER`.

The folder holds these files:

- `latency/aic_steps.csv`: decode steps of a 32B model, from ai-dynamo/aiconfigurator
- `latency/mlenergy.csv`: Qwen3's latencies, from ml-energy/leaderboard
- `published/applied_compute_staleness.csv`: six Qwen3-8B runs, from Dong, Goel and Yu, 2026
- `published/areal_staleness.csv`: throughput by staleness limit, from AReaL's v0.3 report
- `published/primerl_trainer.csv`: step times, from PrimeIntellect-ai/prime-rl
- `published/verl_async.csv`: verl's table of step times by stale share
"""

import math
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.command_line import run_command
from benchmarks.steady_state import Recorded, scenario_with
from benchmarks.tables import print_table
from controller.knobs import Knobs
from controller.model.latency import fit_latency
from trimtab.scheduling.ledger import Outcome, Ticket
from trimtab.scheduling.scheduler import Scheduler
from trimtab.simulation.lognormal import lognormal_lengths
from trimtab.simulation.simulate import run_events


def latency_points(data: Path) -> dict[str, np.ndarray]:
    """Columns of sequences, KV tokens and seconds."""
    steps = pd.read_csv(data / "latency/aic_steps.csv").query("phase == 'decode'")
    points = {"aiconfigurator 32B": np.array([steps.decode_requests, steps.decode_kv_tokens, steps.latency_ms / 1e3])}
    for model, rows in pd.read_csv(data / "latency/mlenergy.csv").groupby("model"):
        kv_tokens = rows.avg_batch * (200 + rows.avg_output_len / 2)
        points[f"ML.ENERGY {model}"] = np.array([rows.avg_batch, kv_tokens, rows.itl_p50_ms / 1e3])
    return points


def held_out_error(points: np.ndarray) -> float:
    """Each batch size is left out of the fit in turn."""
    errors = []
    for size in np.unique(points[0]):
        left_out = points[0] == size
        sequences, kv_tokens, seconds = points[:, left_out]
        errors += list(np.abs(fit_latency(*points[:, ~left_out])(sequences, kv_tokens) / seconds - 1))
    return float(np.median(errors))


def trainer_fit(data: Path) -> tuple[float, float]:
    """The fixed seconds of a step, and the share of peak FLOPs at the margin."""
    rows = pd.read_csv(data / "published/primerl_trainer.csv").query("lora_rank == 0 and gpus == 8")
    rows = rows[rows.model.str.contains("4B") & rows.gpu.str.contains("H100")]
    slope, intercept = np.polyfit(rows.step_s * rows.mfu_pct / 100, rows.step_s, 1)
    return intercept, 1 / slope


class DropOldest(Scheduler):
    """Applied Compute's pipeline: samplers never stop, and a full queue drops its oldest group."""

    def __init__(self, knobs: Knobs, group_size: int, queue_batches: int) -> None:
        super().__init__(knobs, group_size)
        self._queue: deque[Ticket] = deque()
        self._capacity = queue_batches * knobs.batch_groups

    def scored(self, group_id: int, outcome: Outcome, now: float) -> None:
        self._queue.append(self.ledger.outstanding[group_id])
        self._queue[-1].outcome = outcome
        if len(self._queue) > self._capacity:
            self.ledger.close(self._queue.popleft(), "dropped")

    @property
    def can_step(self) -> bool:
        return not self.training and len(self._queue) >= self.knobs.batch_groups

    def take_batch(self) -> list[Ticket]:
        self.training = [self._queue.popleft() for _ in range(self.knobs.batch_groups)]
        return self.training

    def _room(self) -> int:
        return 10**9


def queue_mean_lag(in_flight: float, per_batch: float, queue_batches: float, rho: float, tail_factor: float) -> float:
    """The mean lag when samplers never stop, and feed a queue that drops its oldest entry when it is full.

    This is Applied Compute's closed form (Garg and Li, 2025; Dong, Goel and Yu, 2026).
    `in_flight` and `per_batch` count rollouts. `rho` is sampling throughput divided by training throughput.
    `tail_factor` is the mean length of a group's longest response divided by the mean length of all responses.
    """
    generating = in_flight * tail_factor / per_batch
    return generating + rho if rho < 1 else generating / rho + (2 * queue_batches + rho - 1) / (2 * rho)


def simulated_queue_lag(run: Any) -> float:
    """One engine with a constant time a token, and a trainer as fast as `rho` says."""
    length = 2000
    token_s = 0.01
    sigma = min(np.arange(0.1, 0.5, 0.002), key=lambda s: abs(_tail_factor(s) - run.tail_factor))
    profile = {
        "kv_capacity_tokens": 10**9,
        "prefill_tokens_per_s": 1e12,
        "train_tokens_per_s": run.rollouts_in_flight / token_s / run.rho,
        "decode": {"base_ms": 1e3 * token_s, "per_sequence_ms": 0, "per_kv_token_ms": 0},
    }
    phase = {"prompt_tokens": 1, "response_tokens": length, "length_sigma": math.hypot(sigma, 0.3)}
    scenario = scenario_with(
        phase | {"within_group_sigma": float(sigma)}, gpus=2, profile=profile, staleness_ceiling=1000
    )
    recorded = Recorded(scenario, Knobs(1, run.rollouts_per_batch // 8, 1000, run.rollouts_in_flight), steps=400)
    run_events(scenario, 0, recorded.learner, DropOldest(recorded.knobs, 8, run.queue_batches), recorded)
    return recorded.lag


def _tail_factor(sigma: float) -> float:
    lengths = lognormal_lengths(1000, sigma, sigma, 8, 10**9)
    return float(lengths.longest.mean() / lengths.mean)


def staleness_rows(data: Path) -> list[list[float]]:
    """Measured, by the formula, and simulated."""
    runs = pd.read_csv(data / "published/applied_compute_staleness.csv").itertuples(index=False)
    return [[run[-1], queue_mean_lag(*run[:-1]), simulated_queue_lag(run)] for run in runs]


def speed_by_limit(limits: list[int], steps: int = 25) -> list[float]:
    """Relative to limit 0, on a fixed split with 8,192 rollouts a step."""
    scenario = scenario_with({"response_tokens": 4000})
    steps_s = [Recorded(scenario, Knobs(24, 1024, limit, 80), steps).measure().step_s for limit in limits]
    return [steps_s[0] / step_s for step_s in steps_s]


def main(data: Path) -> None:
    rows = [
        [name, f"{held_out_error(points):.1%}", fit_latency(*points)] for name, points in latency_points(data).items()
    ]
    print_table(["latency data", "median held-out error", "fit to all rows"], rows)
    print("Trainer: {:.2f} s a step, and {:.0%} of peak FLOPs at the margin".format(*trainer_fit(data)))
    print_table(["measured staleness", "formula", "simulated"], staleness_rows(data))
    areal = pd.read_csv(data / "published/areal_staleness.csv").head(5)
    limits = [int(limit) for limit in areal.max_staleness]
    published = (areal.k_tokens_per_s / areal.k_tokens_per_s[0]).tolist()
    print_table(["limit", "AReaL", "simulated"], zip(limits, published, speed_by_limit(limits), strict=True))
    verl = pd.read_csv(data / "published/verl_async.csv").query("table == 'staleness'")
    print_table(["stale share", "verl"], zip(verl.staleness, verl.step_s.iloc[0] / verl.step_s, strict=True))


if __name__ == "__main__":
    run_command(__doc__, main)
