"""Each process's peak memory through a step, a sync and a resize: `python -m benchmarks.memory [MODEL]`.

Memory here is what a process holds privately. The object store and the model's mapped files are shared by the node.
"""

import asyncio
import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import psutil
from typer import Argument

from benchmarks.command_line import run_command
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from controller.policy import Policy
from trainer.batch import Batch, Sample
from trimtab import __version__
from trimtab.cluster.ray_cluster import private_cluster
from trimtab.cluster.worker.messages import Setup
from trimtab.config.job import load_job
from trimtab.data.model_files import local_weights
from trimtab.live.launch import checked_job
from trimtab.preflight.checks import CheckedJob
from trimtab.preflight.memory_budget import MemoryBudget
from trimtab.records.run_folder import RunFolder

SEQUENCE_TOKENS = 256
KEYS = ("cluster.slots=3", "cluster.cpu_share=1.0", "rollout.engine=torch", "rollout.max_tokens=224")
KEYS += ("data.max_prompt_tokens=32", "train.micro_batch_tokens=512", "cluster.weight_sync=broadcast")


class Watch:
    def __init__(self, pids: list[int]) -> None:
        self._processes = [psutil.Process(pid) for pid in pids]
        self._peak = self.idle = self._now()
        self.rows: list[list[Any]] = []
        threading.Thread(target=self._sample, daemon=True).start()

    async def during(self, name: str, work: Awaitable[Any]) -> np.ndarray:
        """Returns each process's peak. The table gets how far that is above its use before and after."""
        before = self._peak = self._now()
        started = time.monotonic()
        await work
        above = self._peak - np.maximum(before, self._now())
        self.rows.append([name, f"{time.monotonic() - started:.2f}", *(max(0, round(each)) for each in above)])
        return self._peak

    def _now(self) -> np.ndarray:
        infos = [process.memory_info() for process in self._processes]
        return np.array([info.rss - info.shared for info in infos]) / 1e6

    def _sample(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                self._peak = np.maximum(self._peak, self._now())
                time.sleep(0.002)


def batch(ranks: int) -> Batch:
    """Two full micro-batches for each rank."""
    rng = np.random.default_rng(0)
    response = SEQUENCE_TOKENS - 32

    def sample(reward: float) -> Sample:
        tokens = rng.integers(1000, size=SEQUENCE_TOKENS, dtype=np.int32)
        logprobs = np.full(response, -9, np.float32)
        return Sample(tokens, logprobs, np.zeros(response, np.int32), np.ones(response, np.bool_), reward)

    return Batch([[sample(reward) for reward in (0, 1) * ranks] for _ in range(2)], 0, 1e-6)


async def measure(checked: CheckedJob, folder: RunFolder) -> None:
    from trimtab.cluster.faults import Faults
    from trimtab.cluster.rendezvous import Rendezvous
    from trimtab.cluster.slot_pool import SlotPool
    from trimtab.cluster.trainer_client import TrainerClient
    from trimtab.cluster.weight_sync import WeightSync

    job = checked.job
    rendezvous = Rendezvous(folder.path)
    logs = folder.path / "logs"
    logs.mkdir()
    token = Path(rendezvous.next_file("shared"))
    setup = Setup(__version__, logs, token, job.model.name, local_weights(job.model.name), None, 300)
    slots = SlotPool(checked, setup, Faults(folder, 0, print), 0, print)
    await slots.fill()
    watch = Watch([int((logs / f"{slot.name}.log").read_text().split()[3]) for slot in slots.active])
    trainers = TrainerClient(slots, job, rendezvous, print)
    sync = WeightSync(trainers, job.cluster, rendezvous, print)
    sampler = slots.client(2)
    loads: asyncio.Queue[Any] = asyncio.Queue()
    serving = asyncio.create_task(sampler.serve(lambda report: report.load_s and loads.put_nowait(report)))

    async def load(version: int, broadcast: bool) -> None:
        await trainers.publish()
        if broadcast:
            sync.update([sampler], version)
        else:
            sync.load(sampler, version)
        await sync.send()
        await sync.settle()
        await loads.get()

    assert checked.model.shape
    budget = MemoryBudget(job, checked.model.shape, checked.machine)
    predictions = []
    await watch.during("load, on 2 ranks", trainers.start(2, None))
    for ranks in (2, 1):
        peak = await watch.during(f"a step on {ranks}", trainers.step(batch(ranks)))
        predicted = sum(budget.describe(ranks)["trainer"].values()) / 1e6
        measured = (peak - watch.idle)[0]
        predictions.append([ranks, round(predicted), round(measured), f"{predicted / measured - 1:+.0%}"])
        await watch.during(f"sync from {ranks}, object store", load(ranks, broadcast=False))
        await watch.during(f"sync from {ranks}, broadcast", load(ranks, broadcast=True))
        await watch.during(f"resize {ranks} to {3 - ranks}", trainers.resize(3 - ranks))
    serving.cancel()
    print_table(["MB above what it holds anyway", "seconds", "rank 0", "rank 1", "sampler"], watch.rows)
    print_table(["ranks", "predicted MB", "measured MB", "error"], predictions)


def main(model: Annotated[str, Argument()] = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.mmap_threshold=131072"  # memory that is kept would hide later peaks
    job = load_job(EXAMPLES / "short-answers/job.toml", [f"model.name={model}", *KEYS])
    checked = checked_job(job, Policy())
    with tempfile.TemporaryDirectory() as scratch, private_cluster(3, 0):
        asyncio.run(measure(checked, RunFolder(Path(scratch), checked.job, checked.policy)))


if __name__ == "__main__":
    run_command(__doc__, main)
