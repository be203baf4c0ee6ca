"""A whole run against what its parts allow: `python -m benchmarks.limit FOLDER GSM8K_TRAIN_JSONL`.

The bare engine and the bare trainer are each timed alone, on one core. With one slot for each, a run can be no faster
than the slower of the two. Cores slow each other down too, so the trainer is also timed beside an engine that it has
nothing to do with. Run nothing else on the machine meanwhile.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.command_line import run_command
from benchmarks.runs import JOBS, run_once, static_policy, trained_tokens
from benchmarks.tables import print_table
from controller.policy import Policy
from sampler.torch_engine import TorchEngine
from trainer.batch import Batch, Group
from trainer.rank import TrainerRank
from trimtab.cluster.worker.cpu_slots import keeping_environment
from trimtab.cluster.worker_configs import engine_config, trainer_config
from trimtab.config.job import load_job
from trimtab.config.settings import as_toml
from trimtab.data.model_files import local_weights
from trimtab.live.group_store import GroupStore
from trimtab.live.launch import checked_job
from trimtab.live.prompts.order import Position, PromptOrder
from trimtab.live.prompts.suspects import Suspects
from trimtab.preflight.checks import CheckedJob
from trimtab.records.step_record import StepRecord

JOB = JOBS / "gsm8k.toml"
STEPS = 5
BARE_STEPS = 3


def endless_groups(checked: CheckedJob, weights: str) -> Iterator[tuple[Group, float]]:
    """From a bare engine whose seats are always full, each with its tokens a second so far."""
    job = checked.job
    engine = TorchEngine(engine_config(checked, weights, 0))
    engine.concurrency = job.start.concurrency
    prompts = PromptOrder(checked.train, 0, False, Position(), Suspects((), print))
    groups = GroupStore(job.rollout.group_size, job.rollout.max_tokens)
    for group_id in range(1000):
        groups.add(group_id, *prompts.take())
        for rollout in groups.place(group_id, 0):
            engine.submit(rollout)
    started = time.perf_counter()
    tokens = 0
    while True:
        step = engine.step()
        tokens += step.running
        for group in groups.finish(step.finished):
            group.set_rewards(range(job.rollout.group_size))
            yield group.samples, tokens / (time.perf_counter() - started)


def sample_for_ever(keys: list[str], weights: str, started: Any) -> None:
    torch.set_num_threads(1)
    for _ in endless_groups(checked_job(load_job(JOB, keys), Policy()), weights):
        started.set()


def bare_parts(keys: list[str]) -> tuple[float, dict[str, list[float]], int]:
    """The engine's tokens a second; the trainer's times for the same steps, by condition; and their tokens."""
    checked = checked_job(load_job(JOB, keys), Policy())
    weights = local_weights(checked.job.model.name)
    size = checked.job.start.batch_groups
    context = multiprocessing.get_context("spawn")
    sampling = context.Event()
    neighbour = context.Process(target=sample_for_ever, args=(keys, weights, sampling), daemon=True)
    groups, engine_speeds = zip(*islice(endless_groups(checked, weights), BARE_STEPS * size), strict=True)
    batches = [Batch(list(groups[start : start + size]), 0, 1e-6, False) for start in range(0, len(groups), size)]

    rank = TrainerRank(trainer_config(checked, weights))
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        neighbour.start()
        rank.join(f"{scratch}/rendezvous", 0, 1)
        rank.step(replace(batches[0], measure_noise=True))
        sampling.wait()
        for batch, condition in product(batches, ("alone", "measuring noise", "beside an engine")):
            os.kill(neighbour.pid, signal.SIGCONT if condition == "beside an engine" else signal.SIGSTOP)
            started = time.perf_counter()
            rank.step(replace(batch, measure_noise=condition == "measuring noise"))
            seconds[condition].append(time.perf_counter() - started)
        rank.leave()
    neighbour.kill()
    neighbour.join()
    return engine_speeds[-1], seconds, sum(len(sample.logprobs) for group in groups for sample in group)


def whole_run(folder: Path, overrides: dict[str, Any]) -> list[StepRecord]:
    """One trainer and one sampler; at the end, a role move."""
    script = [{"step": STEPS + 1, "trainers": 2, "batch_groups": 1}]
    folder.mkdir(parents=True)
    policy = folder / "policy.toml"
    policy.write_text(as_toml(static_policy(script=script)))
    return run_once(JOB, folder / "run", overrides | {"train.steps": STEPS + 3}, policy=policy).steps


def main(folder: Path, data: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    keys = {"data.path": str(data.resolve()), "rollout.engine": "torch", "cluster.slots": 2, "train.max_groups": 1000}
    steps = whole_run(folder, keys)
    steady = steps[1 : STEPS + 1]
    whole = trained_tokens(steady) / sum(step.interval_s for step in steady)
    engine, seconds, tokens = bare_parts([f"{key}={value}" for key, value in keys.items()])
    alone, measuring, beside = (tokens / sum(each) for each in seconds.values())
    rows = [
        ["The whole run, tokens/s", round(whole)],
        ["The bare engine alone, tokens/s", round(engine)],
        ["The bare trainer alone", f"{alone:.0f}; the run makes {whole / min(engine, alone):.0%} of the slower"],
        ["The bare trainer beside a bare engine", f"{beside:.0f}; the run makes {whole / beside:.0%} of that"],
        ["Measuring noise, of a step that does", f"{1 - measuring / alone:.1%}"],
        ["A weight update, for the trainer", f"{median(step.publish_s for step in steady):.2f} s"],
        ["A weight update, for a sampler", f"{median(step.load_s for step in steady if step.load_s):.2f} s"],
        ["A role move", ", ".join(f"{step.move_s:.1f} s" for step in steps if step.move_s)],
    ]
    print_table(["what", "figure"], rows)


if __name__ == "__main__":
    if "GLIBC_TUNABLES" not in os.environ:  # the bare parts get the allocator's settings that a worker has
        os.execve(sys.executable, sys.orig_argv, os.environ | keeping_environment())
    run_command(__doc__, main)
