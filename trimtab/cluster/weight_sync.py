"""Chooses the `Transport` for each weight load, and runs the trainer's side of a broadcast."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from trimtab.cluster.rendezvous import Rendezvous
from trimtab.cluster.sampler_client import SamplerClient
from trimtab.cluster.trainer_client import TrainerClient
from trimtab.cluster.weights.broadcast import Broadcast
from trimtab.cluster.weights.object_store import ObjectStore
from trimtab.cluster.worker.sampler_role import SamplerRole
from trimtab.config.job import Cluster

FAILURES_TO_GIVE_UP = 3
TIMEOUT_SHARE = 0.3
"""A broadcast times out after this share of `hang_timeout_s`, well before its samplers would be taken for hung."""


class WeightSync:
    def __init__(
        self, trainer: TrainerClient, cluster: Cluster, rendezvous: Rendezvous, say: Callable[[str], None]
    ) -> None:
        self.last_broadcast_s = 0.0
        """How long the last broadcast held the trainer up."""
        self._trainer = trainer
        self._rendezvous = rendezvous
        self._say = say
        self._enabled = cluster.weight_sync == "broadcast"
        self._timeout_s = TIMEOUT_SHARE * cluster.hang_timeout_s
        self._pending: Broadcast | None = None
        self._sent: Awaitable[bool] | None = None
        self._members: list[str] = []
        self._file = ""
        self._failures = 0

    def load(self, sampler: SamplerClient, version: int) -> None:
        """Order one sampler to fetch the newest weights from the object store, which needs no help from the trainer."""
        sampler.order(SamplerRole.load_weights, self._trainer.manifest, version, ObjectStore())

    def update(self, samplers: list[SamplerClient], version: int) -> None:
        """Order these samplers to load the weights of the step that has just ended. `send` must follow."""
        if not (self._enabled and self._trainer.weights_changed):
            for sampler in samplers:
                self.load(sampler, version)
            return
        samplers = sorted(samplers, key=lambda sampler: sampler.slot.name)
        names = [sampler.slot.name for sampler in samplers]
        new_group = names != self._members
        if new_group:
            self._file = self._rendezvous.next_file("broadcast")
            self._members = names
        self._pending = Broadcast(self._file, 0, len(names) + 1, new_group, self._timeout_s)
        for rank, sampler in enumerate(samplers, 1):
            sampler.order(SamplerRole.load_weights, self._trainer.manifest, version, replace(self._pending, rank=rank))

    async def send(self) -> None:
        """Start the trainer's broadcast, if `update` has told any samplers to wait for one. `settle` must follow."""
        started = time.monotonic()
        sender, self._pending = self._pending, None
        self.last_broadcast_s = 0.0
        if sender:
            self._sent = await self._trainer.broadcast(sender)
            self.last_broadcast_s = time.monotonic() - started

    async def settle(self) -> None:
        """Wait for the end of the last broadcast, on whose outcome the next `update` depends."""
        started = time.monotonic()
        sent, self._sent = self._sent, None
        if sent is None:
            return
        worked = await sent
        self.last_broadcast_s += time.monotonic() - started
        if worked:
            self._trainer.broadcasts += 1
            self._failures = 0
        else:
            self._failures += 1
            self.failed()
        if self._failures >= FAILURES_TO_GIVE_UP:
            self._enabled = False
            self._say("warning: broadcasts keep failing, so weights now go through the object store; see logs/")

    def release(self, sampler: SamplerClient) -> None:
        """Put a sampler to sleep. It leaves the process group, which its next broadcast must then form again."""
        sampler.order(SamplerRole.release)
        if sampler.slot.name in self._members:
            self._members = []

    def failed(self) -> None:
        """Note that a member's broadcast failed, so that the next one forms a new process group."""
        self._members = []
