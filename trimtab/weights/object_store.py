"""Publishes weights in Ray's object store, and fetches them from it.

Each rank stores its own rows, so publishing takes no collective, and no host has to hold the whole model.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import ray
import torch
from torch import Tensor

from trainer.buckets import BUCKET_ELEMENTS, Layout, NamedWeights, fingerprint, unpack


class Manifest(NamedTuple):
    """Describes one published version of the weights. Ray keeps the buckets as long as any process has the manifest."""

    layouts: list[Layout]
    dtype: torch.dtype
    indexes: list[Any]
    """For each rank, a reference to the list of its parts."""
    fingerprints: dict[str, int]
    buffers: dict[str, Any]
    """The model's few saved tensors that aren't weights, as `as_stored` gives them. vLLM loses them when it sleeps."""

    @classmethod
    def joined(cls, of_ranks: list["Manifest"]) -> "Manifest":
        first = of_ranks[0]
        sums = {name: sum(each.fingerprints[name] for each in of_ranks) % 2**64 for name in first.fingerprints}
        return first._replace(indexes=[index for each in of_ranks for index in each.indexes], fingerprints=sums)

    def stored_buffers(self) -> NamedWeights:
        return [(name, _tensor(*stored)) for name, stored in self.buffers.items()]

    def stored_weights(self, first_bucket: int = 0) -> NamedWeights:
        """Fetch every rank's part of each bucket from that one on, and yield the whole weights."""
        for layout, *references in list(zip(self.layouts, *ray.get(self.indexes), strict=True))[first_bucket:]:
            yield from unpack(layout, [_tensor(*stored) for stored in ray.get(references)])


class ObjectStore:
    """The `Transport` by which a sampler fetches the weights by itself, at any time."""

    collective: ClassVar[bool] = False

    def receive(self, manifest: Manifest, channel: object) -> NamedWeights:
        return manifest.stored_weights()


class StoredShard(Mapping[str, Tensor]):
    """A rank's state in the object store during a resize. Each new rank fetches only the buckets that it needs."""

    def __init__(self, shard: dict[str, Tensor]) -> None:
        """This empties `shard` as it goes, so that its memory is freed bucket by bucket."""
        self._buckets: list[Any] = []
        self._bucket_of: dict[str, int] = {}
        self._open: tuple[int, dict[str, Any]] | None = None
        while shard:
            bucket: dict[str, Any] = {}
            size = 0
            while shard and (not bucket or size + shard[next(iter(shard))].nbytes <= 2 * BUCKET_ELEMENTS):
                key = next(iter(shard))
                size += shard[key].nbytes
                bucket[key], self._bucket_of[key] = as_stored(shard.pop(key)), len(self._buckets)
            self._buckets.append(ray.put(bucket))

    def __getitem__(self, key: str) -> Tensor:
        if self._open is None or self._open[0] != self._bucket_of[key]:
            self._open = self._bucket_of[key], ray.get(self._buckets[self._bucket_of[key]])
        return _tensor(*self._open[1][key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._bucket_of)

    def __len__(self) -> int:
        return len(self._bucket_of)


def confirm(loaded: NamedWeights, fingerprints: Mapping[str, int]) -> None:
    """Check loaded weights against the trainer's. A lost update would otherwise look just like staleness."""
    checked = [(name, fingerprint(weight)) for name, weight in loaded if name in fingerprints]
    if not checked:
        raise RuntimeError("the engine holds no weight under a name that the trainer sent")
    if wrong := [name for name, value in checked if value != fingerprints[name]]:
        raise RuntimeError(f"after an update, {len(wrong)} weights differ from the trainer's, such as {wrong[0]}")


def as_stored(tensor: Tensor) -> tuple[Any, torch.dtype, tuple[int, ...]]:
    """Return a tensor as raw bytes in a numpy array, which Ray reads back without a copy. numpy has no bfloat16.

    Storage that numpy has seen can never be resized again, so this is not for a tensor that may yet be offloaded.
    """
    return tensor.reshape(-1).view(torch.uint8).cpu().numpy(), tensor.dtype, tuple(tensor.shape)


def _tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the store is read-only; we only read
        return torch.from_numpy(raw).view(dtype).view(shape)
