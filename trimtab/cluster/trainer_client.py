"""The driver's connection to the trainer, whose ranks run on the lowest-numbered slots."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, Protocol, TypeVar, TypeVarTuple

import ray
from ray.exceptions import RayError, RayTaskError

from controller.observation import TrainerReading
from trainer.batch import Batch, OutOfMemory, StepResult, longest_sequence
from trainer.distance import Start
from trainer.shares import shares_of
from trimtab.cluster.faults import Damaged, TrainerLost, cause_of
from trimtab.cluster.network import slow_network_warning
from trimtab.cluster.rendezvous import Rendezvous
from trimtab.cluster.slot import WorkerHandle
from trimtab.cluster.slot_pool import SlotPool
from trimtab.cluster.start_file import StartFile
from trimtab.cluster.weights.broadcast import Broadcast
from trimtab.cluster.weights.object_store import Manifest
from trimtab.cluster.worker.messages import Call
from trimtab.cluster.worker.trainer_role import Published, Stepped, TrainerRole
from trimtab.config.job import Job
from trimtab.config.trainer_settings import step_config
from trimtab.errors import RunError
from trimtab.records.trainer_reading import reading_of

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class SavedTensors(Protocol):
    """What the trainer needs of a checkpoint."""

    @property
    def path(self) -> Path: ...

    @property
    def step(self) -> int: ...

    @property
    def checksum(self) -> int: ...


class SequenceTooLong(RunError):
    """The trainer can't fit one sequence in its memory. It is unharmed, and can take another step."""


class TooFewTrainers(Exception):
    """The trainer has run out of memory since it gave up slots. It is unharmed, and the next attempt has them back."""


class TrainerClient:
    manifest: "ray.ObjectRef[Manifest]"
    """A Ray reference to the manifest of the newest weights. It is stored once, because every sampler is sent it."""

    def __init__(
        self,
        slots: SlotPool,
        job: Job,
        rendezvous: Rendezvous,
        say: Callable[[str], None],
        run_folder: Path | None = None,
    ) -> None:
        """With a `run_folder` to keep the start in, it measures how far the model has moved from there."""
        self.micro_batch_tokens = job.train.micro_batch_tokens
        self.broadcasts = 0
        self.weights_changed = False
        """Whether the last step changed the weights."""
        self.slots_in_use = 0
        """The trainer is lost if one of this many first slots is. A resize depends on the old slots and the new."""
        self.fewest_slots = 0
        """The size that the trainer must keep, if it has run out of memory below that."""
        self._shrunk_from = 0
        self._takes_trees = True
        self._has_timed_network = False
        self._slots = slots
        self._job = job
        self._rendezvous = rendezvous
        self._say = say
        self._ranks: list[WorkerHandle] = []
        self._size = 0
        self._start_file = StartFile(run_folder, say) if run_folder else None
        self._start: Start | None = None
        self._has_moved = False
        self.version: int | None = None
        """The step that the trainer's state has reached. It is None while the state is changing, or in doubt."""

    @property
    def alive(self) -> bool:
        return not any(slot.retired for slot in self._slots.active[: self.slots_in_use])

    async def start(self, trainers: int, checkpoint: SavedTensors | None) -> None:
        """Form the trainer on this many slots from the checkpoint, or else from the pretrained weights."""
        self._ranks = []
        self._shrunk_from = 0
        self.slots_in_use = trainers
        self.version = None
        await self._form(trainers)
        if checkpoint:
            await self._load(checkpoint)
        await self.publish()
        self.version = checkpoint.step if checkpoint else 0
        self._has_moved = self.version > 0
        if self._has_moved and self._start_file and not self._start:
            self._start = self._start_file.read()

    async def resize(self, trainers: int) -> None:
        """Move the weights and the optimizer's state to this many slots."""
        version, self.version = self.version, None
        self._shrunk_from = self._size if trainers < self._size else 0
        try:
            await self._form(trainers)
            await self.publish()  # the old ranks own the last published copy, which would die with any of them
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, OutOfMemory):
                self.fewest_slots = max(self.fewest_slots, self._shrunk_from)
            raise TrainerLost(f"the trainer failed while resizing: {cause_of(error)}") from error
        self.version = version

    async def step(
        self,
        batch: Batch,
        before_publishing: Callable[[], Awaitable[None]] | None = None,
        is_last: Callable[[], bool] = lambda: False,
    ) -> tuple[StepResult, TrainerReading]:
        """Make the step's optimizer updates, and publish the new weights.

        `is_last` is asked after the update, so that the run's last step gets a reading of the distance from the start.
        The caller must report the step before it awaits anything, or a sampler could load the new weights as the old.
        """
        self.version = None
        updates = self._job.train.updates
        batches = updates.of(batch)
        results: list[StepResult] = []
        seconds = 0.0
        for number, each in enumerate(batches, 1):
            has_changed = any(earlier.updated for earlier in results)
            stepped, update_s = await self._update(each, number == len(batches), has_changed)
            results.append(stepped[0].result)
            seconds += update_s
        result = updates.summed_up(batch, results)
        publish_s = max(each.publish_s for each in stepped)
        train_s = seconds - publish_s
        kl_from_start = await self._kl_from_start(batch, is_last())
        if before_publishing:
            await before_publishing()
        self.version = batch.version + 1
        self.weights_changed = result.updated
        if result.updated:
            self._keep_manifest([each.published for each in stepped if each.published])
        reading = reading_of(result, batch.entropy, train_s, publish_s)
        return result, replace(reading, kl_from_start=kl_from_start)

    async def publish(self) -> None:
        """Store the weights, and wait until they are in the store."""
        await asyncio.gather(*self._keep_manifest(await self._on_every_rank(TrainerRole.publish)))
        self.slots_in_use = self._size

    async def broadcast(self, sender: Broadcast) -> Awaitable[bool]:
        """Return once the trainer is free to step again. The result then says whether the broadcast worked."""
        later, *_ = await self._on_every_rank(TrainerRole.broadcast, sender)
        assert later is not None
        return self._ranks[0].trainer_result.remote(later)

    async def begin_checkpoint(self, folder: Path) -> Callable[[], Awaitable[int]]:
        """Start to write the present state, and return once the trainer is free to step again.

        The result waits for the end, and returns the tensors' checksum. It raises OSError if the disk fails.
        """
        begun = await self._on_every_rank(TrainerRole.begin_checkpoint, str(folder))
        first = self._ranks[0]
        written = [rank.trainer_result.remote(later) for rank, later in zip(self._ranks, begun, strict=True)]
        ending = await self._on_rank(first, TrainerRole.end_checkpoint, str(folder), written)

        async def checksum() -> int:
            try:
                return await first.trainer_result.remote(ending)
            except RayTaskError as error:
                raise error.cause if isinstance(error.cause, OSError) else error from None

        return checksum

    async def save_model(self, folder: Path, merge_lora: bool, may_linger: bool) -> Callable[[], Awaitable[None]]:
        """Write the model for `transformers` to load, and return once the trainer is free to step again.

        The result waits for whatever is still being written. Both raise OSError if the disk fails.
        """
        with _as_disk_error():
            name = self._job.model.name
            later, *_ = await self._on_every_rank(TrainerRole.save_model, folder, name, merge_lora, may_linger)
        first = self._ranks[0]

        async def written() -> None:
            if later is not None:
                with _as_disk_error():
                    await first.trainer_result.remote(later)

        return written

    async def _on_every_rank(
        self, method: Callable[[TrainerRole, *Arguments], Result], *arguments: *Arguments
    ) -> list[Result]:
        return await asyncio.gather(*(self._on_rank(rank, method, *arguments) for rank in self._ranks))

    def _on_rank(
        self, rank: WorkerHandle, method: Callable[[TrainerRole, *Arguments], Result], *arguments: *Arguments
    ) -> Awaitable[Result]:
        return rank.call_trainer.remote(self._slots.attempt, Call(method, arguments))

    async def _form(self, trainers: int) -> None:
        ranks = [rank for slot in self._slots.active[:trainers] for rank in slot.ranks]
        before = len(self._ranks)
        await self._on_every_rank(TrainerRole.hand_on, len(ranks))
        file = self._rendezvous.next_file("trainer")
        self._size = trainers
        self._ranks = ranks
        joins = (self._on_rank(rank, TrainerRole.join, file, i, len(ranks), before) for i, rank in enumerate(ranks))
        self._takes_trees, *_ = await asyncio.gather(*joins)
        if len({slot.node for slot in self._slots.active[:trainers]}) > 1 and not self._has_timed_network:
            self._has_timed_network = True
            speeds = await self._on_every_rank(TrainerRole.gather_speed)
            if warning := slow_network_warning(self._job, median(speeds)):
                self._say(warning)

    def _keep_manifest(self, of_ranks: list[Published]) -> list[Any]:
        indexes = [rank.trainer_result.remote(each.parts) for rank, each in zip(self._ranks, of_ranks, strict=True)]
        self.manifest = ray.put(Manifest.joined([each.manifest for each in of_ranks], indexes))
        return indexes

    async def _load(self, checkpoint: SavedTensors) -> None:
        try:
            checksum, *_ = await self._on_every_rank(TrainerRole.load_checkpoint, str(checkpoint.path))
        except RayTaskError as error:
            if isinstance(error.cause, ValueError):
                raise Damaged(str(error.cause)) from None
            raise error from None
        if checksum != checkpoint.checksum:
            raise Damaged("its tensors aren't those that were written")

    async def _update(self, batch: Batch, ends_step: bool, has_changed: bool) -> tuple[list[Stepped], float]:
        """Return each rank's result, and the seconds taken. If memory runs out, try again in smaller passes.

        A step that `has_changed` the weights can't be taken again, so it goes on without a group that doesn't fit.
        """
        while True:
            batch = replace(batch, micro_batch_tokens=self.micro_batch_tokens)
            if not (self._start or self._has_moved):
                await self._mark_start(batch)
            started = time.monotonic()
            try:
                stepped = await self._run_passes(self._on_own_shares(batch, ends_step, has_changed))
            except OutOfMemory as cause:
                batch = self._smaller(batch, cause, has_changed)
                continue
            self._has_moved |= stepped[0].result.updated
            return stepped, time.monotonic() - started

    async def _mark_start(self, batch: Batch) -> None:
        """If memory runs out, it will in the step too, which then shrinks the passes for another try."""
        if self._start_file:
            with contextlib.suppress(OutOfMemory):
                self._start, *_ = await self._run_passes(self._on_every_rank(TrainerRole.mark_start, ray.put(batch)))
            self._start_file.replace(self._start)

    async def _kl_from_start(self, batch: Batch, is_last: bool) -> float | None:
        """It is measured within the step, because afterwards the trainer's slots may be lent to sampling."""
        if not self._start or not (is_last or self._start.is_due(batch)):
            return None
        try:
            measuring = self._on_every_rank(TrainerRole.kl_from, ray.put(self._start), self.micro_batch_tokens)
            kl, *_ = await self._run_passes(measuring)
        except OutOfMemory:
            self._start = None
            self._say("warning: the trainer has no memory to measure kl_from_start, so it won't be measured")
            return None
        return kl

    async def _on_own_shares(self, batch: Batch, ends_step: bool, has_changed: bool) -> list[Stepped]:
        """Each team's share is stored by itself, so that a node fetches only what its own ranks need."""
        config = step_config(self._job)
        shares = list(map(ray.put, shares_of(batch, config, len(self._ranks), padded=not self._takes_trees)))
        steps = (
            self._on_rank(rank, TrainerRole.step, shares[index // config.context_parallel], ends_step, has_changed)
            for index, rank in enumerate(self._ranks)
        )
        return await asyncio.gather(*steps)

    async def _run_passes(self, passes: Awaitable[list[Result]]) -> list[Result]:
        """If a rank runs out of memory, this forms the group again and raises OutOfMemory."""
        try:
            return await passes
        except RayTaskError as error:
            if not isinstance(error.cause, OutOfMemory):
                raise
            cause = error.cause
        try:  # the other ranks are still waiting in a collective that the failed rank has left
            await asyncio.gather(*(rank.abort.remote() for rank in self._ranks))
            await asyncio.wait_for(self._form(self._size), self._job.cluster.hang_timeout_s)
        except TimeoutError:
            raise TrainerLost("the trainer's ranks didn't reconnect after one ran out of memory") from None
        raise cause

    def _smaller(self, batch: Batch, cause: OutOfMemory, has_changed: bool) -> Batch:
        """Shrink the passes, or else the batch. Raise SequenceTooLong if the caller can still choose what to do."""
        longest = max((longest_sequence(group) for group in batch.groups), default=0)
        fewest_tokens = -(-longest // self._job.train.context_parallel)
        if self.micro_batch_tokens > max(fewest_tokens, 1):
            self.micro_batch_tokens = tokens = max(self.micro_batch_tokens // 2, fewest_tokens)
            self._say(f"warning: the trainer ran out of memory. Trying again with {tokens} tokens a pass.")
            return batch
        problem = (
            f"the trainer runs out of memory on a single sequence of {longest} tokens ({cause}); raise "
            "cluster.min_trainers or train.context_parallel, lower rollout.max_tokens, or set "
            "train.activation_checkpointing"
        )
        if self._shrunk_from and not has_changed:
            self.version = batch.version
            self.fewest_slots = self._shrunk_from
            raise TooFewTrainers(
                f"the trainer ran out of memory on {self._size} slots, so it goes back to {self._shrunk_from}, and "
                "keeps at least that many"
            )
        if not has_changed:
            self.version = batch.version
            raise SequenceTooLong(problem)
        if not longest:
            raise RunError(problem)
        self._say(f"warning: an update of step {batch.version + 1} leaves out a group, because {problem}")
        return replace(batch, groups=[group for group in batch.groups if longest_sequence(group) < longest])


@contextlib.contextmanager
def _as_disk_error() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, OSError) or "I/O error" in str(error.cause):  # safetensors has its own error
            raise OSError(str(error.cause)) from error
        raise
