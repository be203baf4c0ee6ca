"""The driver's connection to one runner. It sends calls, polls for their answers, and notices a dead runner."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, TypeVar, TypeVarTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trimtab.cluster.client_loops import take_all, until_lost
from trimtab.cluster.runner.actor import Call, RunnerActor
from trimtab.config.user_code.errors import EpisodesLost, RewardError
from trimtab.episodes.environments.service import CLOSING_S

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

RUNNER: Any = ray.remote(RunnerActor)
PAUSE_S = 0.005
"""A pause after each message lets more calls and answers share the next."""
WAIT_S = 1.0


class RunnerClient:
    def __init__(self, name: str, node: str | None, hang_timeout_s: float) -> None:
        self.name = name
        self.node = node
        self.load = 0
        placement = NodeAffinitySchedulingStrategy(node, soft=True) if node else "DEFAULT"
        self.actor = RUNNER.options(num_cpus=0, scheduling_strategy=placement, enable_task_events=False).remote()
        self._hang_timeout_s = hang_timeout_s
        self._ids = count()
        self._dead = False
        self._calls: asyncio.Queue[Call] = asyncio.Queue()  # the episodes in flight bound its size
        self._waiting: dict[int, asyncio.Future[Any]] = {}

    async def call(self, method: Callable[[Any, *Arguments], Awaitable[Result]], *arguments: *Arguments) -> Result:
        answer = None
        if not self._dead:
            future = asyncio.get_running_loop().create_future()
            self._waiting[self.order(method, *arguments)] = future
            answer = await future
        if self._dead:
            raise EpisodesLost(f"{self.name} was lost")
        if isinstance(answer, RewardError):
            raise answer
        return answer  # type: ignore[return-value]

    def order(self, method: Callable[[Any, *Arguments], Awaitable[Any]], *arguments: *Arguments) -> int:
        """Queue a call without waiting for its answer. Calls begin in the order given."""
        call = Call(next(self._ids), method, arguments)
        self._calls.put_nowait(call)
        return call.id

    async def serve(self) -> Exception:
        """Send calls and pass on answers until the runner fails, and return its error."""
        error = await until_lost(self._send(), self._poll())
        self.kill()
        return error

    async def stop(self) -> None:
        """Let the runner close its environments, and end it."""
        try:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(self.actor.stop.remote(), 2 * CLOSING_S)
        finally:
            self.kill()

    def kill(self) -> None:
        self._dead = True
        ray.kill(self.actor)
        self._answer(dict.fromkeys(self._waiting))

    async def _send(self) -> None:
        while True:
            calls = await take_all(self._calls)
            await self.actor.order.remote(calls)
            await asyncio.sleep(PAUSE_S)

    async def _poll(self) -> None:
        while True:
            async with asyncio.timeout(self._hang_timeout_s):
                self._answer(await self.actor.poll.remote(min(WAIT_S, self._hang_timeout_s / 2)))
            await asyncio.sleep(PAUSE_S)

    def _answer(self, answers: dict[int, Any]) -> None:
        for call_id, answer in answers.items():
            future = self._waiting.pop(call_id, None)
            if future and not future.done():
                future.set_result(answer)
