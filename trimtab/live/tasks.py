"""A leg's background tasks. If one fails the leg ends: no error is left unseen."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ray.exceptions import RayError

from trimtab.cluster.faults import TrainerLost, cause_of


class Tasks:
    def __init__(self) -> None:
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._running: set[asyncio.Task[None]] = set()

    def spawn(self, doing: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, name=doing)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def wait(self, task: asyncio.Future[Any], timeout_s: float) -> bool:
        """Whether `task` ended in time. Raises the failure of any task."""
        await asyncio.wait([task, self.failure], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        if self.failure.done():
            raise self.failure.result()
        return task.done()

    async def cancel_all(self) -> None:
        while running := list(self._running):
            for task in running:
                task.cancel()
            await asyncio.wait(running)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if task.cancelled() or (error := task.exception()) is None or self.failure.done():
            return
        if isinstance(error, RayError):  # a sampler's own are dealt with before they get here
            explained = TrainerLost(f"the trainer failed while {task.get_name()}: {cause_of(error)}")
            explained.__cause__, error = error, explained
        self.failure.set_result(error)
