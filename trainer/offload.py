"""Parks a rank's state in host memory while its GPU samples."""

from collections.abc import Iterable

import torch
from torch import Tensor

from trainer.pinned import Arena, aligned


class Offload:
    """The arena is kept, since a colocated run goes there and back at every step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arena: Arena | None = None
        self._parked: list[tuple[torch.UntypedStorage, Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._parked)

    def put(self, tensors: Iterable[Tensor]) -> None:
        """Free the tensors' storage. Every view of it, FSDP's too, is whole again after `bring_back`."""
        storages = {id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}.values()
        needed = sum(aligned(storage.nbytes()) for storage in storages)
        if not self._arena or self._arena.nbytes < needed:
            self._arena = Arena(needed, self._device.type)
        self._arena.clear()
        for storage in storages:
            self._parked.append((storage, self._arena.copy_of(self._bytes_of(storage))))
            storage.resize_(0)
        torch.cuda.empty_cache()

    def bring_back(self) -> None:
        while self._parked:
            storage, copy = self._parked[-1]
            storage.resize_(len(copy))
            self._bytes_of(storage).copy_(copy)
            self._parked.pop()

    def _bytes_of(self, storage: torch.UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage, 0, (storage.nbytes(),), (1,))
