"""Decides when a run writes a checkpoint."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from trimtab.checkpoints.progress import Progress
from trimtab.checkpoints.store import CheckpointStore
from trimtab.errors import RunError
from trimtab.job import Job
from trimtab.steering.control_loop import ControlLoop

TEMPORARY_SHARE = 0.01
"""With `keep_checkpoints = 0`, the run spends this share of its time on a checkpoint that it deletes at the end."""
ROLLBACK_SHARE, ROLLBACK_STEPS = 0.02, 10
"""A run that may roll back spends up to this share of its time on checkpoints, at least so many steps apart."""


class Checkpointing:
    def __init__(
        self,
        job: Job,
        store: CheckpointStore,
        step: int,
        control: ControlLoop,
        progress: Callable[[], Progress],
        save_tensors: Callable[[Path], Awaitable[int]],
        say: Callable[[str], None],
    ) -> None:
        """`step` is the one that the attempt starts from."""
        self._settings, self._store, self._say = job.train, store, say
        self._control, self._progress, self._save_tensors = control, progress, save_tensors
        self._temporary = not job.train.keep_checkpoints
        self._may_recover, self._gave_up = job.cluster.max_recoveries > 0, False
        self._saved_step, self._saved_at, self._write_s = step, time.monotonic(), 0.0

    @property
    def _may_roll_back(self) -> bool:
        return self._control.policy.collapse.max_rollbacks > 0

    async def write_if_due(self, step: int, is_last: bool) -> None:
        every_steps, every_s = self._settings.checkpoint_every_steps, self._settings.checkpoint_every_s
        if self._temporary:
            every_s = min(every_s, self._write_s / TEMPORARY_SHARE)
        if self._may_roll_back and step - self._saved_step >= ROLLBACK_STEPS:
            every_s = min(every_s, self._write_s / ROLLBACK_SHARE)
        if (every_steps and step % every_steps == 0) or time.monotonic() - self._saved_at >= every_s:
            await self.write(step, is_last)

    async def write(self, step: int, is_last: bool = False) -> None:
        of_use = not is_last and not self._gave_up and (self._may_recover or self._may_roll_back)
        if step <= self._saved_step or (self._temporary and not of_use):
            return
        started, health = time.monotonic(), self._control.state.signals.health
        needs_way_back = health.collapse or self._may_roll_back
        try:
            await self._store.write(self._progress, self._save_tensors, health.healthy_step if needs_way_back else None)
        except RunError as error:
            if not self._temporary:
                raise
            self._gave_up = True
            self._say(f"warning: the run goes on without its temporary checkpoint: {error.__cause__}")
        self._saved_step, self._saved_at = step, time.monotonic()
        self._write_s = self._saved_at - started
