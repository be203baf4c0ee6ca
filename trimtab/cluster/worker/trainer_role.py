"""The training half of a worker. It runs one rank, and moves that rank's weights to the samplers and to disk.

The driver imports this module to name its methods, so whatever loads `transformers` or FSDP is imported late.
"""

from collections import deque
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
import torch
import torch.distributed as dist
from ray.exceptions import RayTaskError
from torch import Tensor

from trainer.background import Background
from trainer.batch import Batch, StepResult
from trainer.buckets import NamedWeights, size_of
from trainer.config import TrainerConfig
from trainer.distance import Start
from trainer.shares import Share
from trimtab.cluster.weights.broadcast import Broadcast, Channel
from trimtab.cluster.weights.object_store import Manifest, as_stored
from trimtab.cluster.weights.staging import Staging
from trimtab.cluster.worker.cpu_slots import Pacer, give_back_memory
from trimtab.cluster.worker.idle_cores import IdleCores
from trimtab.cluster.worker.messages import Later
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports

if TYPE_CHECKING:
    from trainer.checkpoint import Snapshot


class Published(NamedTuple):
    manifest: Manifest
    """It covers this rank's rows, and lacks the index of its `parts`."""
    parts: Later


class Stepped(NamedTuple):
    result: StepResult
    published: Published | None
    """None if the step goes on, or didn't change the weights."""
    publish_s: float


class TrainerRole:
    """Storing, sending and writing go on in the background, beside the next step. `result_of` waits for them."""

    def __init__(self, config: TrainerConfig, device: int, pacer: Pacer, most_threads: int = 1) -> None:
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
        self.rank.before_change = self._let_readers_finish
        self._pacer = pacer
        self._channel = Channel(config.device)
        self._staging = Staging(config.device)
        self._cores = IdleCores(most_threads)
        self._storing = Background(config.device)
        self._sending = Background(config.device)
        self._writing = Background(config.device)
        self._saving = Background("cpu")
        self._under_way: dict[Later, Future[Any]] = {}
        self._numbers = count()
        self._first = False
        self._stored: Future[Any] | None = None
        self._written: Future[Any] | None = None
        self._snapshot: Snapshot | None = None

    def result_of(self, later: Later) -> Any:
        """Wait for work that was started in the background. Any thread may call this, once for each piece of work."""
        return self._under_way.pop(later).result()

    def join(self, rendezvous_file: str, rank: int, ranks: int, earlier_ranks: int) -> bool:
        """Return whether the model takes prefix trees, which decides how a batch is divided."""
        if not earlier_ranks:  # nobody will ask for what an abandoned attempt left
            self._under_way.clear()
        self._first = rank == 0
        self._pacer.timed(lambda: self.rank.join(rendezvous_file, rank, ranks, earlier_ranks))
        return self.rank.takes_trees

    def gather_speed(self) -> float:
        return self.rank.gather_speed()

    def hand_on(self, ranks: int) -> None:
        self.rank.hand_on(ranks)
        give_back_memory()

    def reset(self) -> None:
        """A broadcast may be stuck until its time-out, so the next one gets a thread and a channel of its own."""
        self._channel.close()
        self._channel = Channel(self._channel.device)
        self._sending = Background(self._channel.device)
        if self._snapshot:
            self._snapshot.abandon()
        if self._stored:
            wait([self._stored])
        self._stored = self._snapshot = None
        self.rank.leave()

    def step(self, stored_share: "ray.ObjectRef[Share]", ends_step: bool, has_changed: bool) -> Stepped:
        """Make one update. The step's last publishes the weights, if it or an earlier one `has_changed` them."""
        with self._cores.during_passes(self._cores_for_writing):
            result, _ = self._pacer.timed(lambda: self.rank.step(ray.get(stored_share)))
        if not (ends_step and (result.updated or has_changed)):
            return Stepped(result, None, 0.0)
        published, publish_s = self._pacer.timed(self.publish)
        return Stepped(result, published, publish_s)

    def mark_start(self, stored_batch: "ray.ObjectRef[Batch]") -> Start | None:
        """Only the first rank returns it."""
        with self._cores.during_passes(self._cores_for_writing):
            start, _ = self._pacer.timed(lambda: self.rank.mark_start(ray.get(stored_batch)))
        return start if self._first else None

    def kl_from(self, stored_start: "ray.ObjectRef[Start]", micro_batch_tokens: int) -> float | None:
        with self._cores.during_passes(self._cores_for_writing):
            kl, _ = self._pacer.timed(lambda: self.rank.kl_from(ray.get(stored_start), micro_batch_tokens))
        return kl

    def publish(self) -> Published:
        """Start to put this rank's rows of the weights in the object store."""
        rank = self.rank
        buffers = {name: as_stored(buffer) for name, buffer in rank.buffers.items() if self._first}
        manifest = Manifest(rank.layouts, rank.dtype, [], rank.fingerprints(), buffers)
        self._stored = self._storing.submit(lambda: [ray.put(as_stored(rank.part(each))) for each in rank.layouts])
        return Published(manifest, self._later(self._stored))

    def broadcast(self, sender: Broadcast) -> Later | None:
        """Send the weights from the first rank, whose result says whether that worked. Every rank joins every gather.

        If the node has room for a copy of the weights, this returns once they are gathered.
        """
        if not self._first:
            deque(map(self.rank.gather, self.rank.layouts), maxlen=0)
            return None
        channel = self._channel
        rank = self.rank
        staged = self._staging.has_room(size_of(rank.layouts, rank.dtype))
        stage = self._staging.begin(rank.layouts, rank.dtype, dist.get_world_size()) if staged else None
        sends: list[Future[Any]] = [self._sending.submit(partial(channel.open, sender))]
        for layout in rank.layouts:
            parts = stage(rank.gather(layout)) if stage else rank.gather(layout)
            sends.append(self._sending.submit(partial(_send, channel, parts)))
            if not staged:
                wait(sends[-1:])
            del parts
        return self._later(self._sending.submit(lambda: all(each.result() for each in sends[1:])))

    def offload(self) -> None:
        self.rank.offload()

    def begin_checkpoint(self, folder: str) -> Later:
        """Start to write this rank's files. The result goes to `end_checkpoint`."""
        if self._snapshot:
            self._snapshot.abandon()
        self._snapshot = self.rank.snapshot()
        self._written = self._writing.submit(partial(self._snapshot.write, folder))
        return self._later(self._written)

    def end_checkpoint(self, folder: str, of_ranks: list[Any]) -> Later:
        """Write the index once every rank has written its files. The result is the checkpoint's checksum."""
        return self._later(self._writing.submit(partial(_write_index, folder, of_ranks)))

    def load_checkpoint(self, folder: str) -> int:
        return self.rank.load_checkpoint(folder)

    def save_model(self, folder: Path, base: str, merge: bool, may_linger: bool) -> Later | None:
        """Write the model. Under LoRA, write the adapter for the model named `base`, or with `merge` both in one.

        If it `may_linger` and the node has room for a copy, the first rank writes that in the background.
        """
        weights = self.rank.full_weights(torch.float32)
        try:
            if not self._first:
                return None
            if may_linger and self._staging.has_room(size_of(self.rank.layouts, torch.float32)):
                copies = [(name, weight.to("cpu", copy=True)) for name, weight in weights]
                return self._later(self._saving.submit(partial(self._write_model, copies, folder, base, merge)))
            self._write_model(weights, folder, base, merge)
            return None
        finally:
            deque(weights, maxlen=0)  # the other ranks wait for this rank's gathers, even after a full disk

    def _write_model(self, weights: NamedWeights, folder: Path, base: str, merge: bool) -> None:
        from trainer.saving import save_adapter, save_model
        from trimtab.cluster.weights.lora_merge import BaseWeights

        config = self.rank.config
        if config.lora is None:
            save_model(self.rank.skeleton, weights, folder)
        elif merge:
            merged = BaseWeights(config.model, config.lora, "cpu").merged(dict(weights), torch.float32)
            save_model(self.rank.skeleton, merged, folder)
        else:
            save_adapter(self.rank.skeleton, config.lora, base, weights, folder)

    def _cores_for_writing(self) -> int:
        return 1 if self._written and not self._written.done() else 0

    def _later(self, work: Future[Any]) -> Later:
        later = Later(next(self._numbers))
        self._under_way[later] = work
        return later

    def _let_readers_finish(self) -> None:
        stored, self._stored = self._stored, None
        if stored:
            stored.result()
        if self._snapshot and self._staging.has_room(self._snapshot.attached_bytes):
            self._snapshot.detach()
        elif self._snapshot and self._written:
            wait([self._written])


def _send(channel: Channel, parts: Tensor) -> bool:
    return channel.broadcast(parts.to(channel.device))


def _write_index(folder: str, of_ranks: list[Any]) -> int:
    from trainer.checkpoint import write_index

    ray.wait(of_ranks, num_returns=len(of_ranks))  # after a failure too, as the driver then removes the folder
    try:
        return write_index(folder, ray.get(of_ranks))
    except RayTaskError as error:
        raise error.cause from None
