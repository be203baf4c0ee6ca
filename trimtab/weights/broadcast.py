"""Weights by collective broadcast, from the first trainer rank to the samplers that are awake: NCCL on CUDA, else gloo.

A broadcast is only ever a faster way. Whoever it fails takes the rest of the same buckets from the object store.
"""

import os
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.buckets import part_sizes, unpack
from trimtab.weights.object_store import Manifest

ERROR_HANDLING, CLEAN_UP_ONLY, TORCH_DEFAULT = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", "3"


class Seat(NamedTuple):
    """A place in one broadcast. The sender's rank is 0."""

    rendezvous_file: str
    rank: int
    members: int
    new_group: bool
    timeout_s: float


class Channel:
    """One process's end. Its group stands apart from torch's default one, which FSDP or vLLM has."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._group: Any = None
        self._timeout = timedelta()

    @property
    def working(self) -> bool:
        return self._group is not None

    def open(self, seat: Seat) -> None:
        self._timeout = timedelta(seconds=seat.timeout_s)
        if not seat.new_group:
            return
        self.close()
        try:
            self._group = self._form(seat)
        except RuntimeError:
            traceback.print_exc()

    def broadcast(self, parts: Tensor) -> bool:
        """Sends or fills `parts`. Returns whether that worked; after a failure, nothing does until a new group."""
        if self.working:
            try:
                self._group.broadcast(parts.view(torch.uint8), 0).wait(self._timeout)
            except RuntimeError:
                traceback.print_exc()
                self.close()
        return self.working

    def close(self) -> None:
        """Members that wait on this one then fail at once over gloo, and at their time-out over NCCL."""
        if self.working and self._device == "cuda":
            self._group.abort()
        self._group = None

    def receive(self, manifest: Manifest, seat: Seat | None) -> Iterator[tuple[str, Tensor]]:
        done, ranks = 0, len(manifest.indexes)
        if seat:
            self.open(seat)
        while seat and self.working and done < len(manifest.layouts):
            layout = manifest.layouts[done]
            parts = torch.empty(ranks, sum(part_sizes(layout, ranks)), dtype=manifest.dtype, device=self._device)
            if self.broadcast(parts):
                yield from unpack(layout, parts.unbind())
                done += 1
            del parts
        if rest := manifest.layouts[done:]:
            for layout, stored in zip(rest, manifest.stored_parts(done), strict=True):
                yield from unpack(layout, stored)

    def _form(self, seat: Seat) -> Any:
        store = dist.FileStore(seat.rendezvous_file, seat.members)
        store.set_timeout(self._timeout)
        # NCCL's set-up has no time-out of its own, so make sure first that every member is there.
        store.set(f"here-{seat.rank}", "")
        store.wait([f"here-{rank}" for rank in range(seat.members)], self._timeout)
        if self._device != "cuda":
            return dist.ProcessGroupGloo(store, seat.rank, seat.members, self._timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = 2 * self._timeout  # our own wait gives up first
        # By default the watchdog ends the process after any error. A group reads this as it is made.
        os.environ[ERROR_HANDLING], usual = CLEAN_UP_ONLY, os.environ.get(ERROR_HANDLING, TORCH_DEFAULT)
        try:
            return dist.ProcessGroupNCCL(store, seat.rank, seat.members, options)
        finally:
            os.environ[ERROR_HANDLING] = usual
