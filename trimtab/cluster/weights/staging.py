"""Holds a whole copy of the weights in host memory, so that they can travel while the device computes.

With a copy, the trainer pauses only to gather the weights, and a sampler only to copy them in. Without room for one,
both wait for the whole broadcast.
"""

import psutil
from torch import Tensor

from trainer.background import pinned

SHARERS = {"cuda": 16, "cpu": 4}
"""A slot stages only if this many copies would fit in the free memory, as the node's other slots stage theirs too."""


class Staging:
    def __init__(self, device: str) -> None:
        self._on_cuda = device == "cuda"
        self._room = psutil.virtual_memory().available / SHARERS[device]

    def has_room(self, nbytes: int) -> bool:
        return nbytes <= self._room

    def stage(self, part: Tensor) -> Tensor:
        return pinned(part) if self._on_cuda else part
