"""One slot, which is a reservation in Ray and the workers on it. If one of them fails, the whole slot is replaced."""

import asyncio
import contextlib
import os
from typing import cast

import ray
from ray.actor import ActorHandle, ActorProxy
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trimtab.cluster.worker.actor import Worker
from trimtab.cluster.worker.cpu_slots import keeping_environment
from trimtab.cluster.worker.messages import Setup
from trimtab.cluster.worker_configs import engine_config, trainer_config
from trimtab.config.trainer_settings import lora_of
from trimtab.preflight.checks import CheckedJob

WorkerHandle = ActorProxy[Worker]
WORKER = ray.remote(Worker)
CONCURRENT_CALLS = 16
"""Enough for an order, a poll, a trainer call, four results and an abort, and as many from an abandoned attempt."""
RESERVATION_POLL_S = 0.05


def with_fixed_threads(setup: Setup, slots: int) -> Setup:
    """Give each slot an even share of the cores, if it would otherwise take whichever are idle."""
    if setup.most_threads == 1:
        return setup
    share = len(os.sched_getaffinity(0)) // slots
    return setup._replace(most_threads=1, fixed_threads=max(1, min(share, setup.most_threads)))


class Slot:
    sampler: WorkerHandle
    kv_capacity_tokens: int
    node: str

    def __init__(self, checked: CheckedJob, serial: int) -> None:
        self.name = f"slot-{serial}"
        self.ranks: list[WorkerHandle] = []
        self.workers: list[WorkerHandle] = []
        self.retired = False
        self._checked = checked
        self._serial = serial
        self._width = checked.job.cluster.gpus_per_slot
        self._gpus = self._width if checked.machine.on_cuda else 0
        self._reservation = placement_group([{"CPU": self._width, "GPU": self._gpus}])

    async def reserve(self, timeout_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while placement_group_table(self._reservation)["state"] != "CREATED":
                    await asyncio.sleep(RESERVATION_POLL_S)
                return True
        return False

    async def start(self, setup: Setup, attempt: int) -> None:
        """Start the engine and the trainer ranks. Ray gives the GPUs to the sampler, and the ranks are told which."""
        if self._checked.policy.batching.lockstep:
            setup = with_fixed_threads(setup, self._checked.limits.slots)
        job = self._checked.job
        self.sampler = self._new_worker(self._gpus)
        node = await self.sampler.prepare.remote(setup, self.name, None, attempt)
        self.node = node.id
        engine = engine_config(self._checked, node.weights, self._serial)
        started = self.sampler.start_engine.remote(job.rollout.engine, engine, lora_of(job))
        if job.rollout.engine == "torch":
            self.ranks = [self.sampler]
        else:  # vLLM claims its process's default torch.distributed group, so a trainer rank can't share that process
            self.ranks = [self._new_worker(0) for _ in range(self._width)]
            names = [f"{self.name}-trainer-{device}" for device in range(self._width)]
            pairs = zip(self.ranks, names, strict=True)
            await asyncio.gather(*(rank.prepare.remote(setup, name, node.gpus, attempt) for rank, name in pairs))
        if self._gpus:  # vLLM measures free memory as it starts, and a rank's new context would upset that
            await started
        config = trainer_config(self._checked, node.weights)
        ranks = [rank.start_trainer.remote(config, device) for device, rank in enumerate(self.ranks)]
        self.kv_capacity_tokens, _ = await asyncio.gather(started, asyncio.gather(*ranks))

    async def reset(self, attempt: int) -> None:
        await asyncio.gather(*(worker.reset.remote(attempt) for worker in self.workers))

    async def reseed(self, checked: CheckedJob) -> None:
        seeds = engine_config(checked, "", self._serial).seed, checked.job.train.seed
        await asyncio.gather(*(worker.reseed.remote(*seeds) for worker in self.workers))

    def retire(self) -> None:
        if not self.retired:
            self.retired = True
            for worker in self.workers:
                ray.kill(cast(ActorHandle[Worker], worker))
            remove_placement_group(self._reservation)

    def _new_worker(self, gpus: int) -> WorkerHandle:
        options = WORKER.options(
            num_cpus=0.25,  # below one, Ray also makes the worker single-threaded
            num_gpus=gpus,
            max_concurrency=CONCURRENT_CALLS,
            runtime_env={} if self._checked.machine.on_cuda else {"env_vars": keeping_environment()},
            enable_task_events=False,  # Ray would keep a record of every poll
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._reservation, 0),
        )
        self.workers.append(options.remote())
        return self.workers[-1]
