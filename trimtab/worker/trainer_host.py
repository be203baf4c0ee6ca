"""The training half of a worker. It runs one rank, and moves that rank's weights to the samplers and to disk.

The driver imports this module to name its methods, so whatever loads `transformers` or FSDP is imported late.
"""

from collections import deque
from pathlib import Path
from typing import NamedTuple

import ray
import torch

from trainer.batch import Batch, StepResult
from trainer.buckets import fingerprint, pieces
from trainer.config import TrainerConfig
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports
from trimtab.weights.broadcast import Broadcast, Channel
from trimtab.weights.object_store import Manifest, StoredShard, as_stored
from trimtab.worker.cpu_slots import Pacer, give_back_memory


class Stepped(NamedTuple):
    result: StepResult
    manifest: Manifest | None
    """The manifest of this rank's rows, if the weights changed."""
    publish_s: float


class TrainerHost:
    def __init__(self, config: TrainerConfig, device: int, pacer: Pacer) -> None:
        """`device` is an index into the slot's own GPUs, and is set for the calling thread."""
        with heavy_imports():
            from trainer.pretrained import IncompleteModel
            from trainer.rank import TrainerRank

        if config.device == "cuda":
            torch.cuda.set_device(device)
        try:
            self.rank = TrainerRank(config)
        except IncompleteModel as error:
            raise InputError(f"model.name: {error}") from None
        self._pacer, self._channel = pacer, Channel(config.device)
        self._first, self._ranks = False, 0

    def join(self, rendezvous_file: str, rank: int, ranks: int, shards: list[StoredShard]) -> None:
        """Join a process group, and copy this rank's rows from the shards that the last group left, if any."""
        from trainer.shards import ShardSource

        source = ShardSource(len(shards), shards.__getitem__) if shards else None
        self._first, self._ranks = rank == 0, ranks
        self._pacer.timed(lambda: self.rank.join(rendezvous_file, rank, ranks, source))

    def leave(self) -> StoredShard:
        """Leave the process group, and put this rank's weights and optimizer state in the object store."""
        shard = self.rank.export()
        self.rank.leave()
        stored = StoredShard(shard)
        torch.cuda.empty_cache()
        give_back_memory()
        return stored

    def reset(self) -> None:
        self._channel.close()
        self.rank.leave()

    def step(self, stored_batch: "ray.ObjectRef[Batch]") -> Stepped:
        result, _ = self._pacer.timed(lambda: self.rank.step(ray.get(stored_batch)))
        return Stepped(result, *self._pacer.timed(self.publish)) if result.updated else Stepped(result, None, 0.0)

    def publish(self) -> Manifest:
        """Put this rank's rows of the weights in the object store."""
        references = []
        fingerprints: dict[str, int] = {}
        for layout in self.rank.layouts:
            part = self.rank.part(layout)
            fingerprints |= {name: fingerprint(rows) for name, rows in pieces(layout, part, self._ranks)}
            references.append(ray.put(as_stored(part)))
            del part
        buffers = {name: as_stored(buffer) for name, buffer in self.rank.buffers.items() if self._first}
        return Manifest(self.rank.layouts, self.rank.dtype, [ray.put(references)], fingerprints, buffers)

    def broadcast(self, sender: Broadcast) -> bool:
        """Send the weights and return whether that worked. Every rank joins every gather, even after a failure."""
        if self._first:
            self._channel.open(sender)
        for layout in self.rank.layouts:
            parts = self.rank.gather(layout)
            if self._first:
                self._channel.broadcast(parts)
            del parts
        return self._channel.working

    def offload(self) -> None:
        self.rank.offload()

    def save_checkpoint(self, folder: str) -> int:
        return self.rank.save_checkpoint(folder)

    def load_checkpoint(self, folder: str) -> int:
        return self.rank.load_checkpoint(folder)

    def save_model(self, folder: Path, base: str, merge: bool) -> None:
        """Write the model. Under LoRA, write the adapter for the model named `base`, or with `merge` both in one."""
        from trainer.saving import save_adapter, save_model
        from trimtab.weights.lora_merge import BaseWeights

        config, weights = self.rank.config, self.rank.full_weights(torch.float32)
        try:
            if not self._first:
                return
            if config.lora is None:
                save_model(self.rank.skeleton, weights, folder)
            elif merge:
                merged = BaseWeights(config.model, config.lora, "cpu").merged(dict(weights), torch.float32)
                save_model(self.rank.skeleton, merged, folder)
            else:
                save_adapter(self.rank.skeleton, config.lora, base, weights, folder)
        finally:
            deque(weights, maxlen=0)  # the other ranks wait for this rank's gathers, even after a full disk
