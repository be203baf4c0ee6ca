"""Publishes weights in Ray's object store, and fetches them from it.

Each rank stores its own rows, so publishing takes no collective, and no node has to hold the whole model.
"""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import ray
import torch
from torch import Tensor

from trainer.buckets import Buckets, Layout, NamedWeights, fingerprint, size_of


class Manifest(NamedTuple):
    """Describes one published version of the weights. Ray keeps the buckets as long as any process has the manifest."""

    layouts: list[Layout]
    dtype: torch.dtype
    indexes: list[Any]
    """For each rank, a reference to the list of its parts. It resolves once the rank has stored them."""
    fingerprints: dict[str, int]
    buffers: dict[str, Any]
    """The model's few saved tensors that aren't weights, as `as_stored` gives them. vLLM loses them when it sleeps."""

    @classmethod
    def joined(cls, of_ranks: list["Manifest"], indexes: list[Any]) -> "Manifest":
        first = of_ranks[0]
        sums = {name: sum(each.fingerprints[name] for each in of_ranks) % 2**64 for name in first.fingerprints}
        return first._replace(indexes=indexes, fingerprints=sums)

    def stored_buffers(self) -> NamedWeights:
        return [(name, _tensor(*stored)) for name, stored in self.buffers.items()]

    @property
    def nbytes(self) -> int:
        return size_of(self.layouts, self.dtype)

    def stored_buckets(self, first: int = 0) -> Buckets:
        """Fetch every rank's part of each bucket from that one on."""
        for layout, *references in list(zip(self.layouts, *ray.get(self.indexes), strict=True))[first:]:
            yield layout, [_tensor(*stored) for stored in ray.get(references)]


class ObjectStore:
    """The `Transport` by which a sampler fetches the weights by itself, at any time."""

    collective: ClassVar[bool] = False

    def receive(self, manifest: Manifest, channel: object) -> Buckets:
        return manifest.stored_buckets()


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
