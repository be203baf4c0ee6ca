"""Throughput beside TRL's `GRPOTrainer`: `python -m benchmarks.against_trl PART FOLDER GSM8K_TRAIN_JSONL SETTING...`.

PART is `settings`, which times each SETTING of `trl_run.py`, or else `throughput`, which takes the best one. It needs
the `benchmark` extra, and `throughput` takes vLLM from the environment of `make test-vllm`. Contenders take turns on
the same cores, so run nothing else meanwhile.

TRL runs without activation checkpointing, and with the allocator settings of Trimtab's workers. It generates with
`transformers`, because its colocated vLLM fails at the first weight update on vLLM's CPU build.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from benchmarks.command_line import run_command
from benchmarks.runs import JOBS, steps_of, trained_tokens
from benchmarks.tables import print_table
from trimtab.cluster.worker.cpu_slots import keeping_environment
from trimtab.records.step_record import StepRecord

ROOT = Path(__file__).parent.parent
GSM8K = JOBS / "gsm8k.toml"
SAME_BATCH = str(JOBS / "same-batch.toml")
VLLM_PYTHON = ROOT / ".venv-vllm/bin/python"
SEEDS = range(3)

Contender = Callable[[Path, Path, list[str]], list[Any]]
"""Gives the command for a job, a run folder and overrides."""


class Result(NamedTuple):
    steps: list[StepRecord]
    wall_s: float
    """Of the whole command: start-up, training and saving the model."""
    peak_gb: float

    @property
    def tokens_per_s(self) -> float:
        """Of responses, from the first prompt to the last step, so filling a pipeline counts against it."""
        return trained_tokens(self.steps) / self.steps[-1].time_s

    @property
    def warm_tokens_per_s(self) -> float:
        return trained_tokens(self.steps[1:]) / (self.steps[-1].time_s - self.steps[0].time_s)


def trl(setting: str, job: Path, out: Path, keys: list[str]) -> list[Any]:
    """It gets the allocator's settings that our workers give themselves."""
    environment = [f"{name}={value}" for name, value in keeping_environment().items()]
    return ["env", *environment, sys.executable, "-m", "benchmarks.trl_run", job, out, setting, *keys]


def trimtab(engine: str, job: Path, out: Path, keys: list[str], policy: str = SAME_BATCH) -> list[Any]:
    python = VLLM_PYTHON if engine == "vllm" else sys.executable
    options = [f"--out={out}", f"--policy={policy}", f"--set=rollout.engine={engine}"]
    return [python, "-m", "trimtab", "run", job, *options, *(f"--set={key}" for key in keys)]


def measure(contender: Contender, job: Path, out: Path, keys: list[str]) -> Result:
    """Memory is how much less the machine has available, which counts what processes share only once."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    lowest = before = psutil.virtual_memory().available
    with out.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(contender(job, out, keys), cwd=ROOT, stdout=log, stderr=log)
        while process.poll() is None:
            lowest = min(lowest, psutil.virtual_memory().available)
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"a run failed; see {log.name}")
    result = Result(steps_of(out), time.monotonic() - started, (before - lowest) / 1e9)
    shutil.rmtree(out / "model")
    print(
        f"{out.name}: {result.tokens_per_s:.0f} tokens/s, {len(result.steps)} steps, {result.wall_s:.0f} s", flush=True
    )
    return result


def take_turns(
    contenders: Mapping[str, Contender], job: Path, folder: Path, keys: list[str]
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for seed in SEEDS:
        for name, contender in contenders.items():
            results[name].append(measure(contender, job, folder / f"{name}-{seed}", [*keys, f"train.seed={seed}"]))
    return results


def spread(values: list[float]) -> str:
    return f"{median(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def settings(folder: Path, data: Path, names: list[str]) -> None:
    """Time each of TRL's settings for two steps."""
    keys = [f"data.path={data.resolve()}", "train.max_groups=8"]
    rows = []
    for name in names:
        result = measure(partial(trl, name), GSM8K, folder / "settings" / name, keys)
        rows.append([name, round(result.tokens_per_s), round(result.warm_tokens_per_s), f"{result.peak_gb:.1f}"])
    print_table(["TRL's setting", "trained tokens/s", "after the first step", "peak GB"], rows)


def throughput(folder: Path, data: Path, trl_setting: str) -> None:
    """Compare trained tokens a second over five steps, in the precision of TRL's setting."""
    contenders = {
        "trl": partial(trl, trl_setting),
        "torch": partial(trimtab, "torch"),
        "vllm": partial(trimtab, "vllm"),
    }
    dtype = "float32" if trl_setting.startswith("float32") else "bfloat16"
    keys = [f"data.path={data.resolve()}", f"model.dtype={dtype}"]
    results = take_turns(contenders, GSM8K, folder / "throughput", keys)
    rows = []
    for name, runs in results.items():
        assert not any(step.number("skipped_groups") for run in runs for step in run.steps)
        row = [name]
        for speed_of in (attrgetter("tokens_per_s"), attrgetter("warm_tokens_per_s")):
            speeds = list(map(speed_of, runs))
            row += [spread(speeds), f"{median(speeds) / median(map(speed_of, results['trl'])):.2f}"]
        rows.append([*row, f"{median(run.peak_gb for run in runs):.1f}"])
    print_table(["", "trained tokens/s", "times TRL", "after the first step", "times TRL", "peak GB"], rows)


if __name__ == "__main__":
    run_command(__doc__, settings, throughput)
