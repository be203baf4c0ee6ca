"""The training half of a slot's worker: one rank, and its ways to the samplers and the disk."""

from collections import deque
from pathlib import Path
from typing import NamedTuple

import ray
import torch

from trainer.batch import Batch, StepResult
from trainer.buckets import fingerprint, pieces
from trainer.config import TrainerConfig
from trainer.rank import TrainerRank
from trainer.saving import save_adapter, save_model
from trainer.shards import ShardSource
from trimtab.weights.broadcast import Channel, Seat
from trimtab.weights.object_store import Manifest, StoredShard, put_part
from trimtab.worker.cpu_slots import Pacer, give_back_memory


class Stepped(NamedTuple):
    result: StepResult
    manifest: Manifest | None
    """Of this rank's rows, if the weights changed."""
    publish_s: float


def make_host(config: TrainerConfig, device: int, pacer: Pacer) -> "TrainerHost":
    """`device` counts among the slot's own GPUs. It is set for the calling thread."""
    if config.device == "cuda":
        torch.cuda.set_device(device)
    return TrainerHost(TrainerRank(config), pacer)


class TrainerHost:
    def __init__(self, rank: TrainerRank, pacer: Pacer) -> None:
        self.rank, self._pacer, self._channel = rank, pacer, Channel(rank.config.device)
        self._first, self._ranks = False, 0

    def join(self, rendezvous_file: str, rank: int, ranks: int, shards: list[StoredShard]) -> None:
        source = ShardSource(len(shards), shards.__getitem__) if shards else None
        self._first, self._ranks = rank == 0, ranks
        self._pacer.timed(lambda: self.rank.join(rendezvous_file, rank, ranks, source))

    def leave(self) -> StoredShard:
        shard = self.rank.export()
        self.rank.leave()
        stored = StoredShard(shard)
        torch.cuda.empty_cache()
        give_back_memory()
        return stored

    def reset(self) -> None:
        self._channel.close()
        self.rank.leave()

    def step(self, batch: Batch) -> Stepped:
        result, _ = self._pacer.timed(lambda: self.rank.step(batch))
        return Stepped(result, *self._pacer.timed(self.publish)) if result.updated else Stepped(result, None, 0.0)

    def publish(self) -> Manifest:
        references = []
        fingerprints: dict[str, int] = {}
        for layout in self.rank.layouts:
            part = self.rank.part(layout)
            fingerprints |= {name: fingerprint(rows) for name, rows in pieces(layout, part, self._ranks)}
            references.append(put_part(part))
            del part
        return Manifest(self.rank.layouts, self.rank.dtype, [ray.put(references)], fingerprints)

    def broadcast(self, seat: Seat) -> bool:
        """Returns whether it worked. Every rank goes through all the gathers, whatever becomes of the broadcast."""
        if self._first:
            self._channel.open(seat)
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

    def save(self, folder: Path, base: str, merge: bool) -> None:
        """The model; or, under LoRA, the adapter for the model named `base`, or with `merge` the two in one."""
        config, weights = self.rank.config, self.rank.full_weights(torch.float32)
        try:
            if not self._first:
                return
            if config.lora is None:
                save_model(self.rank.skeleton, weights, folder)
            elif merge:
                from trimtab.weights.lora_merge import BaseWeights

                merged = BaseWeights(config.model, config.lora, "cpu").merged(dict(weights), torch.float32)
                save_model(self.rank.skeleton, merged, folder)
            else:
                save_adapter(config.lora, base, weights, folder)
        finally:
            deque(weights, maxlen=0)  # the other ranks' gathers need this one, even after a full disk
