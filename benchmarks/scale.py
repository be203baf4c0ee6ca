"""Whether one driver keeps up with 512 slots: `python -m benchmarks.scale`.

The driver, its scheduler and controller, Ray's calls, the tokenizer and the reward processes are real. The slots are
stand-ins that finish rollouts at the pace of the `h100-qwen3-8b` profile.
"""

import asyncio
import json
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil

from benchmarks.command_line import run_command
from benchmarks.runs import JOBS
from benchmarks.tables import print_table
from trimtab.cluster.ray_cluster import private_cluster
from trimtab.config.job import load_job
from trimtab.config.policy_file import load_policy
from trimtab.config.profile import load_profile
from trimtab.live.launch import checked_job
from trimtab.preflight.checks import CheckedJob
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.run_folder import RunFolder
from trimtab.records.step_record import StepRecord

SLOTS = 512
SEATS = 128
TRAINERS = 300
"""The split at which the profile's roles are in balance, for prompts of 300 tokens and responses of 600."""
STEPS = 12
WARM_UP_STEPS = 4
STEP_S = 2.0
KEYS = (f"cluster.slots={SLOTS}", f"start.trainers={TRAINERS}", f"start.concurrency={SEATS}", "rollout.engine=torch")
KEYS += ("start.batch_groups=2048", "start.max_staleness=8", "rollout.max_tokens=4096", "train.max_groups=10000000")
KEYS += ("reward.workers=16",)


class Clocks:
    """A listener that notes, at each step, the rollouts taken in, and the driver's CPU time and the machine's."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int, float, float]] = []
        self.lags: list[float] = []

    def step(self, record: StepRecord) -> None:
        rollouts = sum(map(len, record.response_tokens))
        machine = psutil.cpu_times()
        machine_s = machine.user + machine.nice + machine.system
        self.marks.append((record.time_s, rollouts, time.process_time(), machine_s))
        self.lags.append(record.staleness_mean)

    def decision(self, record: DecisionRecord) -> None: ...


def drive(checked: CheckedJob, folder: RunFolder) -> None:
    import ray

    from benchmarks import stand_ins
    from trimtab.cluster import slot_pool
    from trimtab.live.driver import Driver

    ray.cloudpickle.register_pickle_by_value(stand_ins)
    tokens = stand_ins.RESPONSE_TOKENS
    clocks = Clocks()
    token_s = load_profile("h100-qwen3-8b").costs().latency(SEATS, SEATS * (300 + tokens / 2))
    actor = ray.remote(stand_ins.StandIns).options(max_concurrency=10**4, enable_task_events=False)
    slot_pool.Slot = partial(stand_ins.StandInSlot, actor.remote(token_s, STEP_S))
    asyncio.run(Driver(checked, "", folder, [folder, clocks], print, time.monotonic, subprocess.DEVNULL).run())

    times_s, rollouts, *cpus_s = np.array(clocks.marks[WARM_UP_STEPS:]).T
    offered = (SLOTS - TRAINERS) * SEATS / (token_s * tokens)
    wall_s = times_s[-1] - times_s[0]
    taken = rollouts[1:].sum() / wall_s
    cores = [f"{(each[-1] - each[0]) / wall_s:.2f}" for each in cpus_s]
    row = [round(offered), round(taken), f"{taken / offered:.0%}", *cores, fmean(clocks.lags[WARM_UP_STEPS:])]
    print_table(["rollouts/s with full seats", "trained", "share", "driver's cores", "all cores", "mean lag"], [row])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "train.jsonl"
        words = ["a", "tin", "of", "red", "hens", "had", "six", "eggs", "and"]
        prompts = (" ".join(np.random.default_rng(row).choice(words, 270)) for row in range(40_000))
        data.write_text("".join(json.dumps({"question": prompt, "answer": "1"}) + "\n" for prompt in prompts))
        job = load_job(JOBS / "gsm8k.toml", [f"data.path={data}", f"train.steps={STEPS}", *KEYS])
        checked = checked_job(job, load_policy("static"))
        with private_cluster(SLOTS, 0):
            drive(checked, RunFolder(Path(scratch) / "run", checked.job, checked.policy))


if __name__ == "__main__":
    run_command(__doc__, main)
