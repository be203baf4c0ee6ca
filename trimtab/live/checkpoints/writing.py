"""Decides when a run writes a checkpoint. Training goes on while one is written.

With `keep_checkpoints = 0`, the first temporary checkpoint follows the first step, so that no fault sends the run back
to step 0.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from ray.exceptions import RayError, RayTaskError

from trimtab.errors import RunError
from trimtab.live.checkpoints.progress import Progress
from trimtab.live.checkpoints.store import BeginTensors, CheckpointStore
from trimtab.live.live_control import LiveControlLoop
from trimtab.live.tasks import Tasks
from trimtab.preflight.checks import CheckedJob
from trimtab.preflight.storage import CHECKPOINT_BYTES, trained_parameters

TEMPORARY_SHARE = 0.01
"""With `keep_checkpoints = 0`, the run spends this share of its time on a checkpoint that it deletes at the end."""
GUARD_STEPS = 5
GUARD_GROWTH = 0.25
"""A guard checkpoint is a state to go back to after a collapse. One is due when the run has grown by this share of its
steps, and by at least so many, which covers the early steps in which a model gains most."""
GUARD_SHARE = 0.02
TIMED_GUARD_STEPS = 10
"""Further ones take up to this share of the run's time, at least so many steps apart."""
ROOM_FOR_A_GUARD = 2.5
"""The disk must have room for so many checkpoints: the guard, the run's last, and the model."""


class Checkpointing:
    def __init__(
        self,
        checked: CheckedJob,
        store: CheckpointStore,
        step: int,
        control: LiveControlLoop,
        progress: Callable[[], Progress],
        begin_tensors: BeginTensors,
        tasks: Tasks,
        say: Callable[[str], None],
    ) -> None:
        """`step` is the one that the attempt starts from."""
        job = checked.job
        self._settings = job.train
        self._store = store
        self._say = say
        self._control = control
        self._progress = progress
        self._begin_tensors = begin_tensors
        self._tasks = tasks
        self._under_way: asyncio.Task[None] | None = None
        self._temporary = not job.train.keep_checkpoints
        self._may_recover = job.cluster.max_recoveries > 0
        self._gave_up = False
        self._saved_step = step
        self._saved_at = time.monotonic()
        self._write_s = 0.0
        self._expected_bytes = CHECKPOINT_BYTES * trained_parameters(checked)
        self._warned_of_room = False

    async def write_if_due(self, step: int, is_last: bool) -> None:
        every_steps = self._settings.checkpoint_every_steps
        every_s = self._settings.checkpoint_every_s
        if self._temporary:
            every_s = min(every_s, self._write_s / TEMPORARY_SHARE)
        writing = self._under_way and not self._under_way.done()
        timely = time.monotonic() - self._saved_at >= every_s and not writing
        asked_for = timely or bool(every_steps and step % every_steps == 0)
        may_guard = not writing and not is_last
        if not asked_for and not (may_guard and self._guard_is_due(step)):
            return
        if finish := await self._begin(step, is_last, is_guard=not asked_for):
            self._under_way = self._tasks.spawn("writing a checkpoint", self._beside_training(finish))

    async def write(self, step: int, is_last: bool = False) -> None:
        """Write a checkpoint of this step, unless there is one, and wait for it."""
        if finish := await self._begin(step, is_last, is_guard=False):
            await finish()

    async def finish_writing(self) -> None:
        if self._under_way:
            await asyncio.wait([self._under_way])

    def _guard_is_due(self, step: int) -> bool:
        if self._gave_up or self._control.state.signals.health.collapse or not self._may_go_back:
            return False
        steps = step - self._saved_step
        grown = steps >= max(GUARD_STEPS, GUARD_GROWTH * self._saved_step)
        cheap = steps >= TIMED_GUARD_STEPS and time.monotonic() - self._saved_at >= self._write_s / GUARD_SHARE
        return (grown or cheap) and self._has_room_for_a_guard()

    def _has_room_for_a_guard(self) -> bool:
        needed = ROOM_FOR_A_GUARD * (self._store.latest_bytes() or self._expected_bytes)
        has_room = self._store.free_bytes() >= needed
        if not (has_room or self._warned_of_room):
            self._warned_of_room = True
            self._say(
                f"warning: until the disk has {needed / 1e9:.3g} GB free, the run writes no extra checkpoints, so a "
                "collapse would take it further back"
            )
        return has_room

    @property
    def _may_go_back(self) -> bool:
        """It is false only for a run that wants no checkpoints, no recovery and no answer to a collapse."""
        return not self._temporary or self._may_recover or self._control.acts_on_collapse

    async def _begin(self, step: int, is_last: bool, is_guard: bool) -> Callable[[], Awaitable[None]] | None:
        await self.finish_writing()
        started = time.monotonic()
        health = self._control.state.signals.health
        of_use = self._may_go_back and not self._gave_up and (health.collapse or not is_last)
        if step <= self._saved_step or (self._temporary and not of_use):
            return None
        healthy_step = None if is_last and health.is_sound else health.healthy_step
        optional = self._temporary or is_guard

        def progress() -> Progress:
            return replace(self._progress(), is_guard=is_guard)

        async def finish() -> None:
            with self._forgiving(optional):
                await written()
                self._saved_step = step
            self._saved_at = time.monotonic()
            self._write_s = self._saved_at - started

        with self._forgiving(optional):
            written = await self._store.begin(progress, self._begin_tensors, healthy_step)
            return finish
        return None

    async def _beside_training(self, finish: Callable[[], Awaitable[None]]) -> None:
        """A rank that was writing may have left the trainer since, so its loss costs only this checkpoint."""
        try:
            await finish()
        except RayError as error:
            if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
                raise
            self._say("warning: a checkpoint was lost with a worker that was writing it")

    @contextlib.contextmanager
    def _forgiving(self, optional: bool) -> Iterator[None]:
        """Let an error end the run only if the user asked for the checkpoint."""
        try:
            yield
        except RunError as error:
            if not optional:
                raise
            self._gave_up = True
            self._say(f"warning: the run goes on without its temporary checkpoints: {error.__cause__}")
