"""Host memory that a GPU reads and writes at full speed.

torch's own pinned tensors are rounded up to a power of two and never given back, so a large model's copies would pin
several times their size after a few role moves. An arena pins just what it is asked for, until it is dropped.
"""

import mmap
import weakref

import torch
from torch import Tensor

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class Arena:
    def __init__(self, nbytes: int, device: str) -> None:
        """`nbytes` must cover the `aligned` size of each copy."""
        self.nbytes = nbytes
        self._used = 0
        self._bytes = _host_bytes(max(nbytes, 1))
        if device == "cuda":
            runtime = torch.cuda.cudart()
            address = self._bytes.data_ptr()
            torch.cuda.check_error(runtime.cudaHostRegister(address, len(self._bytes), 0))
            # The memory must outlive its registration, so the finalizer holds on to it.
            weakref.finalize(self, lambda _: runtime.cudaHostUnregister(address), self._bytes).atexit = False

    def clear(self) -> None:
        """Let later copies overwrite the earlier ones."""
        self._used = 0

    def copy_of(self, tensor: Tensor) -> Tensor:
        room = self._bytes.narrow(0, self._used, tensor.nbytes)
        self._used += aligned(tensor.nbytes)
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _host_bytes(count: int) -> Tensor:
    """Whole pages of its own, as no page may be registered twice."""
    return torch.frombuffer(mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
