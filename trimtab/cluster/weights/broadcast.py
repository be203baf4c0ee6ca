"""Sends weights by collective broadcast from the first trainer rank to the samplers, over NCCL on CUDA or else gloo.

The same weights are always in the object store too. If a broadcast fails, a sampler fetches the rest from there.
vLLM's own weight-transfer engines leave no way to do that during an update, and the torch engine couldn't use them.
"""

import os
import threading
import time
import traceback
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.buckets import Buckets, part_sizes
from trainer.internals import set_group_timeout
from trainer.roll_call import roll_call
from trimtab.cluster.weights.object_store import Manifest

ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
CLEAN_UP_ONLY = "2"
TORCH_DEFAULT = "3"


@dataclass(frozen=True)
class Broadcast:
    """The `Transport` for one member of one broadcast. The sender has rank 0."""

    collective: ClassVar[bool] = True
    rendezvous_file: str
    rank: int
    members: int
    new_group: bool
    """Whether to form a new process group, because the members have changed or the last broadcast failed."""
    timeout_s: float

    def receive(self, manifest: Manifest, channel: "Channel") -> Buckets:
        ranks = len(manifest.indexes)
        channel.open(self)
        for bucket, layout in enumerate(manifest.layouts):
            parts = torch.empty(ranks, sum(part_sizes(layout, ranks)), dtype=manifest.dtype, device=channel.device)
            if not channel.broadcast(parts):
                del parts
                yield from manifest.stored_buckets(first=bucket)
                return
            yield layout, parts.unbind()
            del parts


class Channel:
    """One process's end of the broadcasts. It has its own process group, since FSDP or vLLM owns the default one."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._group: Any = None
        self._timeout = timedelta()

    @property
    def working(self) -> bool:
        return self._group is not None

    def open(self, member: Broadcast) -> None:
        self._timeout = timedelta(seconds=member.timeout_s)
        if not member.new_group:
            return
        self.close()
        try:
            self._group = self._connected(self._form(member))
        except RuntimeError:
            traceback.print_exc()

    def broadcast(self, parts: Tensor) -> bool:
        """Send or fill `parts`, and return whether that worked. After a failure, only a new group can work."""
        if self.working:
            try:
                self._group.broadcast(parts.view(torch.uint8), 0).wait(self._timeout)
            except RuntimeError:
                traceback.print_exc()
                self.close()
        return self.working

    def close(self) -> None:
        """Leave the group. Members that wait for this one fail at once over gloo, and at their time-out over NCCL."""
        if self.working and self.device == "cuda":
            self._group.abort()
        self._group = None

    def _connected(self, group: Any) -> Any:
        """NCCL connects within a group's first collective, which then blocks with no time-out if a member has died.

        So that one is made on a thread which can be left behind.
        """
        byte = torch.zeros(1, dtype=torch.uint8, device=self.device)
        outcome: Future[None] = Future()

        def connect() -> None:
            try:
                group.broadcast(byte, 0).wait(self._timeout)
                outcome.set_result(None)
            except RuntimeError as error:
                outcome.set_exception(RuntimeError(str(error)))  # its frames would keep the group open

        threading.Thread(target=connect, name="connecting", daemon=True).start()
        try:
            outcome.result(self._timeout.total_seconds())
        except TimeoutError:
            raise RuntimeError("the members of a broadcast didn't connect in time") from None
        return group

    def _form(self, member: Broadcast) -> Any:
        store = dist.FileStore(member.rendezvous_file, member.members)
        deadline = time.monotonic() + member.timeout_s
        store.set_timeout(self._timeout)
        roll_call(store, member.rank, member.members, give_up=lambda: time.monotonic() > deadline)
        if self.device != "cuda":
            return dist.ProcessGroupGloo(store, member.rank, member.members, self._timeout)
        options = dist.ProcessGroupNCCL.Options()
        set_group_timeout(options, 2 * self._timeout)  # our own wait gives up first
        # By default NCCL's watchdog ends the process after any error. A group reads this variable when it is made.
        usual = os.environ.get(ERROR_HANDLING, TORCH_DEFAULT)
        os.environ[ERROR_HANDLING] = CLEAN_UP_ONLY
        try:
            return dist.ProcessGroupNCCL(store, member.rank, member.members, options)
        finally:
            os.environ[ERROR_HANDLING] = usual
