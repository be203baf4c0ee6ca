"""Published weights, and their way through Ray's object store.

Each rank stores its own rows, so publishing takes no collective, and no host has to hold the whole model.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import ray
import torch
from torch import Tensor

from trainer.buckets import BUCKET_ELEMENTS, Layout, fingerprint

Weights = Iterable[tuple[str, Tensor]]


class Manifest(NamedTuple):
    """One published set of weights. It names the buckets, which live for as long as someone holds it."""

    layouts: list[Layout]
    dtype: torch.dtype
    indexes: list[Any]
    """For each rank, a reference to the list of its parts."""
    fingerprints: dict[str, int]

    @classmethod
    def joined(cls, of_ranks: list["Manifest"]) -> "Manifest":
        first = of_ranks[0]
        sums = {name: sum(each.fingerprints[name] for each in of_ranks) % 2**64 for name in first.fingerprints}
        return cls(first.layouts, first.dtype, [index for each in of_ranks for index in each.indexes], sums)

    def stored_parts(self, first_bucket: int) -> Iterator[list[Tensor]]:
        """For each bucket from that one on, every rank's part."""
        for references in list(zip(*ray.get(self.indexes), strict=True))[first_bucket:]:
            yield [_tensor(*stored) for stored in ray.get(list(references))]


def put_part(part: Tensor) -> Any:
    return ray.put(_stored(part))


class StoredShard(Mapping[str, Tensor]):
    """A rank's state on its way to a group of another size. A reader fetches only the buckets that it needs."""

    def __init__(self, shard: dict[str, Tensor]) -> None:
        """Empties `shard` as it goes, so that its memory is freed bucket by bucket."""
        self._buckets: list[Any] = []
        self._bucket_of: dict[str, int] = {}
        self._open: tuple[int, dict[str, Any]] | None = None
        while shard:
            bucket: dict[str, Any] = {}
            size = 0
            while shard and (not bucket or size + shard[next(iter(shard))].nbytes <= 2 * BUCKET_ELEMENTS):
                key = next(iter(shard))
                size += shard[key].nbytes
                bucket[key], self._bucket_of[key] = _stored(shard.pop(key)), len(self._buckets)
            self._buckets.append(ray.put(bucket))

    def __getitem__(self, key: str) -> Tensor:
        if self._open is None or self._open[0] != self._bucket_of[key]:
            self._open = self._bucket_of[key], ray.get(self._buckets[self._bucket_of[key]])
        return _tensor(*self._open[1][key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._bucket_of)

    def __len__(self) -> int:
        return len(self._bucket_of)


def confirm(held: Weights, fingerprints: Mapping[str, int]) -> None:
    """Weights that never arrive look just like staleness, so read them back from the engine."""
    checked = [(name, fingerprint(weight)) for name, weight in held if name in fingerprints]
    if not checked:
        raise RuntimeError("the engine holds no weight under a name that the trainer sent")
    if wrong := [name for name, value in checked if value != fingerprints[name]]:
        raise RuntimeError(f"after an update, {len(wrong)} weights differ from the trainer's, such as {wrong[0]}")


def _stored(tensor: Tensor) -> tuple[Any, torch.dtype, tuple[int, ...]]:
    """As raw bytes in a numpy array, which Ray reads back without a copy; numpy has no bfloat16.

    Storage that numpy has seen can never be resized again, so this is not for a tensor that may yet be offloaded.
    """
    return tensor.reshape(-1).view(torch.uint8).cpu().numpy(), tensor.dtype, tuple(tensor.shape)


def _tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the store is read-only; we only read
        return torch.from_numpy(raw).view(dtype).view(shape)
