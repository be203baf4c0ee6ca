"""Decides, load by load, whether new weights go by broadcast or through the object store."""

import time
from collections.abc import Callable
from typing import Any

from trimtab.cluster.rendezvous import Rendezvous
from trimtab.cluster.sampler_client import Link
from trimtab.cluster.trainer_client import TrainerGroup
from trimtab.job import Cluster
from trimtab.weights.broadcast import Seat

FAILURES_TO_GIVE_UP = 3
TIMEOUT_SHARE = 0.3
"""Of `hang_timeout_s`: a sampler has to give up on a broadcast well before it would be taken for hung."""


class WeightSync:
    """A broadcast needs the trainer, so it serves the samplers that ask as a step ends. The others, which are waking
    or were still loading, can't wait for the next one."""

    def __init__(
        self, trainers: TrainerGroup, cluster: Cluster, rendezvous: Rendezvous, say: Callable[[str], None]
    ) -> None:
        self.broadcasts = 0
        self.last_s = 0.0
        self._trainers, self._rendezvous, self._say = trainers, rendezvous, say
        self._enabled, self._timeout_s = cluster.weight_sync == "broadcast", TIMEOUT_SHARE * cluster.hang_timeout_s
        self._round: list[tuple[str, list[Any]]] | None = None
        self._members: list[str] = []
        self._file = ""
        self._failures = 0

    def begin(self) -> None:
        """The loads that are asked for from now until `send`, with no `await` between, make up one broadcast."""
        self._round = [] if self._enabled else None

    def load(self, link: Link, version: int, waking: bool) -> None:
        order: list[Any] = [self._trainers.manifest, version, None]
        link.order_later("load_weights", order)
        if self._round is not None and not waking:
            self._round.append((link.slot.name, order))

    async def send(self) -> None:
        receivers, self._round, self.last_s, started = self._round, None, 0.0, time.monotonic()
        if not receivers:
            return
        receivers.sort(key=lambda receiver: receiver[0])
        names = [name for name, _ in receivers]
        if new_group := names != self._members:
            self._members, self._file = names, self._rendezvous.next_file("broadcast")
        seat = Seat(self._file, 0, len(names) + 1, new_group, self._timeout_s)
        for rank, (_, order) in enumerate(receivers, 1):  # they are still in their queues, as nothing has yielded
            order[-1] = seat._replace(rank=rank)
        worked, *_ = await self._trainers.all("broadcast", seat)
        self.last_s = time.monotonic() - started
        self.broadcasts += worked
        self._failures = 0 if worked else self._failures + 1
        if not worked:
            self.failed()
        if self._failures >= FAILURES_TO_GIVE_UP:
            self._enabled = False
            self._say("warning: broadcasts keep failing, so weights now go through the object store; see logs/")

    def failed(self) -> None:
        """The next broadcast forms a new group."""
        self._members = []
