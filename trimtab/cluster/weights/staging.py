"""Holds a whole copy of the weights in host memory, so that they can travel while the device computes.

With a copy, the trainer pauses only to gather the weights, and a sampler only to copy them in. Without room for one,
both wait for the whole broadcast.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch import Tensor

from trainer.buckets import Layout, part_sizes
from trainer.pinned import Arena, aligned

SHARERS = {"cuda": 16, "cpu": 4}
"""A slot stages only if this many copies would fit in the free memory, as the node's other slots stage theirs too."""
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
OWN_CGROUPS = Path("/proc/self/cgroup")
SPARE_SHARE = 0.01
"""The parts' padding changes with the number of ranks, and pinning an arena anew takes many seconds."""


def free_host_bytes() -> int:
    """What the host has free, or the limit of this process's container or Slurm job if that is lower."""
    limits = [psutil.virtual_memory().available]
    own = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    paths = [Path(line.split(":", 2)[2].lstrip("/")) for line in own]
    for file in CGROUP_LIMITS:
        for folder in {Path(), *paths, *(parent for path in paths for parent in path.parents)}:
            with contextlib.suppress(OSError, ValueError):  # there is no such group, or its limit is "max"
                limits.append(int((file.parent / folder / file.name).read_text()))
    return min(limits)


class Staging:
    def __init__(self, device: str) -> None:
        self._device = device
        self._room = free_host_bytes() / SHARERS[device]
        self._arena: Arena | None = None

    def has_room(self, nbytes: int) -> bool:
        return nbytes <= self._room

    def begin(self, layouts: list[Layout], dtype: torch.dtype, ranks: int) -> Callable[[Tensor], Tensor]:
        """Return what stages the parts of one version of the weights. They overwrite the version before."""
        if self._device != "cuda":
            return lambda part: part
        needed = ranks * sum(aligned(dtype.itemsize * sum(part_sizes(layout, ranks))) for layout in layouts)
        if not self._arena or self._arena.nbytes < needed:
            self._arena = None  # it is freed first
            self._arena = Arena(int(needed * (1 + SPARE_SHARE)), self._device)
        self._arena.clear()
        return self._arena.copy_of
