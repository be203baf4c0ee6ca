"""Decides when a run writes a checkpoint."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from trimtab.checkpoints.progress import Progress
from trimtab.checkpoints.store import CheckpointStore
from trimtab.errors import RunError
from trimtab.job import Job

TEMPORARY_SHARE = 0.01
"""With `keep_checkpoints = 0`, the run spends this share of its time on a checkpoint that it deletes at the end."""


class Checkpointing:
    def __init__(
        self,
        job: Job,
        store: CheckpointStore,
        step: int,
        progress: Callable[[], Progress],
        save_tensors: Callable[[Path], Awaitable[int]],
        say: Callable[[str], None],
    ) -> None:
        """`step` is the one that the attempt starts from."""
        self._settings, self._store, self._say = job.train, store, say
        self._progress, self._save_tensors = progress, save_tensors
        self._temporary = not job.train.keep_checkpoints
        self._enabled = not self._temporary or job.cluster.max_recoveries > 0
        self._saved_step, self._saved_at, self._write_s = step, time.monotonic(), 0.0

    async def write_if_due(self, step: int, is_last: bool) -> None:
        every_steps, every_s = self._settings.checkpoint_every_steps, self._settings.checkpoint_every_s
        if self._temporary:
            every_s = min(every_s, self._write_s / TEMPORARY_SHARE)
        if (every_steps and step % every_steps == 0) or time.monotonic() - self._saved_at >= every_s:
            await self.write(step, is_last)

    async def write(self, step: int, is_last: bool = False) -> None:
        if not self._enabled or step <= self._saved_step or (self._temporary and is_last):
            return
        started = time.monotonic()
        try:
            await self._store.write(self._progress, self._save_tensors)
        except RunError as error:
            if not self._temporary:
                raise
            self._enabled = False
            self._say(f"warning: the run goes on without its temporary checkpoint: {error.__cause__}")
        self._saved_step, self._saved_at = step, time.monotonic()
        self._write_s = self._saved_at - started
