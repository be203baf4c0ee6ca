"""Runs an attempt's background tasks. If one of them fails the attempt ends, so no error goes unseen."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ray.exceptions import RayError

from trimtab.cluster.faults import TrainerLost, cause_of


class Tasks:
    def __init__(self) -> None:
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, doing: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work, name=doing)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def wait(self, task: asyncio.Task[Any], timeout_s: float | None = None) -> bool:
        """Wait for a task from `spawn`, and return whether it ended in time. Raise if any task has failed."""
        await asyncio.wait([task, self._failure], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if self._failure.done():
            raise self._failure.result()
        return task not in self._running

    def fail(self, error: BaseException) -> None:
        """Have `wait` raise this error, unless another came first."""
        if not self._failure.done():
            self._failure.set_result(error)

    async def cancel_all(self) -> None:
        while running := list(self._running):
            for task in running:
                task.cancel()
            await asyncio.wait(running)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if task.cancelled() or (error := task.exception()) is None:
            return
        if isinstance(error, RayError):  # `LiveExecutor` deals with a sampler's errors, so this is the trainer's
            explained = TrainerLost(f"the trainer failed while {task.get_name()}: {cause_of(error)}")
            explained.__cause__ = error
            error = explained
        self.fail(error)
