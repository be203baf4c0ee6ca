"""The driver's handle on the trainer ranks."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayTaskError

from controller.observation import TrainerReading
from trainer.batch import Batch, OutOfMemory, StepResult
from trainer.ess import pooled
from trimtab.cluster.faults import TrainerLost
from trimtab.cluster.rendezvous import Rendezvous
from trimtab.cluster.slot_pool import Slots
from trimtab.errors import RunError
from trimtab.job import Job
from trimtab.weights.object_store import Manifest


class TrainerGroup:
    manifest: Any
    """A reference to that of the newest weights: stored once, since every sampler is sent it."""

    def __init__(
        self, slots: Slots, job: Job, rendezvous: Rendezvous, micro_batch_tokens: int, say: Callable[[str], None]
    ) -> None:
        self.micro_batch_tokens = micro_batch_tokens
        self.holds = 0
        """How many of the first slots it depends on: during a resize, those of both groups."""
        self._slots, self._leg, self._job, self._rendezvous, self._say = slots, slots.leg, job, rendezvous, say
        self._ranks: list[Any] = []
        self._size = 0

    async def form(self, trainers: int) -> None:
        """From the shards of the group before, or else from the pretrained weights."""
        self.holds = max(self.holds, trainers)
        shards = await self.all("leave")
        self._size, self._ranks = trainers, [rank for slot in self._slots.active[:trainers] for rank in slot.ranks]
        file, ranks = self._rendezvous.next_file("trainer"), len(self._ranks)
        joins = [rank.trainer.remote(self._leg, "join", file, i, ranks, shards) for i, rank in enumerate(self._ranks)]
        await asyncio.gather(*joins)

    async def publish(self) -> None:
        self.manifest = ray.put(Manifest.joined(await self.all("publish")))
        self.holds = self._size

    async def step(self, batch: Batch) -> tuple[StepResult, TrainerReading]:
        while True:
            started = time.monotonic()
            if stepped := await self._try_step(replace(batch, micro_batch_tokens=self.micro_batch_tokens)):
                break
        result, publish_s = stepped[0].result, max(each.publish_s for each in stepped)
        if result.updated:
            self.manifest = ray.put(Manifest.joined([each.manifest for each in stepped]))
        weights = result.token_weights
        return result, TrainerReading(
            train_s=time.monotonic() - started - publish_s,
            publish_s=publish_s,
            computed_tokens=result.computed_tokens,
            ess=pooled(weights.values()).ess if weights else None,
            ess_by_lag={lag: (sums.tokens, sums.ess) for lag, sums in weights.items()},
            sequence_ess=result.sequence_ess,
            noise_signal=result.noise.signal if result.noise else None,
            noise_variance=result.noise.variance if result.noise else None,
        )

    async def all(self, method: str, *arguments: Any) -> list[Any]:
        return await asyncio.gather(*(rank.trainer.remote(self._leg, method, *arguments) for rank in self._ranks))

    async def _try_step(self, batch: Batch) -> list[Any] | None:
        try:
            return await self.all("step", ray.put(batch) if len(self._ranks) > 1 else batch)
        except RayTaskError as error:
            if not isinstance(error.cause, OutOfMemory):
                raise
            self._lower_budget(batch, error.cause)
        try:  # the other ranks wait in a collective that this one has given up
            await asyncio.gather(*(rank.abort.remote() for rank in self._ranks))
            await asyncio.wait_for(self.form(self._size), self._job.cluster.hang_timeout_s)
        except TimeoutError:
            raise TrainerLost("the trainer's ranks didn't regroup after one ran out of memory") from None
        return None

    def _lower_budget(self, batch: Batch, cause: OutOfMemory) -> None:
        longest = max(len(sample.tokens) for group in batch.groups for sample in group)
        if self.micro_batch_tokens <= longest:
            raise RunError(
                f"the trainer runs out of memory on a single sequence of {longest} tokens ({cause}); raise "
                "cluster.min_trainers, lower rollout.max_tokens, or set train.activation_checkpointing"
            )
        self.micro_batch_tokens = max(self.micro_batch_tokens // 2, longest)
        self._say(f"warning: the trainer ran out of memory. Trying again with {self.micro_batch_tokens} tokens a pass.")
