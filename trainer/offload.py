"""Parks a rank's state in host memory while its GPU samples."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Offload:
    """The host's buffers are pinned and kept, since a colocated run goes there and back at every step."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._emptied: list[torch.UntypedStorage] = []

    def __bool__(self) -> bool:
        return bool(self._emptied)

    def put(self, tensors: Iterable[Tensor]) -> None:
        """Free the tensors' storage. Every view of it, FSDP's too, is whole again after `bring_back`."""
        storages = list({id(storage): storage for storage in map(Tensor.untyped_storage, tensors)}.values())
        if [len(buffer) for buffer in self._buffers] != [storage.nbytes() for storage in storages]:
            self._buffers = [
                torch.empty(each.nbytes(), dtype=torch.uint8, pin_memory=each.is_cuda) for each in storages
            ]
        for storage, buffer in zip(storages, self._buffers, strict=True):
            buffer.untyped_storage().copy_(storage)
            storage.resize_(0)
            self._emptied.append(storage)
        torch.cuda.empty_cache()

    def bring_back(self) -> None:
        while self._emptied:
            storage = self._emptied[-1]
            buffer = self._buffers[len(self._emptied) - 1]
            storage.resize_(len(buffer))
            storage.copy_(buffer.untyped_storage())
            self._emptied.pop()
