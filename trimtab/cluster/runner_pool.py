"""The run's runners, one on each node that has a slot. They play its episodes and score its groups."""

import asyncio
import contextlib
import math
import pickle
from collections import Counter
from collections.abc import AsyncIterator, Callable
from itertools import count
from pathlib import Path

from ray.exceptions import RayError, RayTaskError

from trimtab.cluster.faults import Faults, cause_of
from trimtab.cluster.runner_client import RunnerClient
from trimtab.cluster.slot_pool import SlotPool
from trimtab.episodes.rewards.conventions import Request
from trimtab.episodes.rewards.pool import RewardPool, Scorer
from trimtab.episodes.rewards.scoring import ScoreReply
from trimtab.episodes.runner import Runner
from trimtab.errors import RunError
from trimtab.preflight.checks import CheckedJob


class RunnerPool(Scorer):
    def __init__(self, checked: CheckedJob, logs: Path, slots: SlotPool, faults: Faults) -> None:
        super().__init__()
        self._checked = checked
        self._logs = logs
        self._slots = slots
        self._faults = faults
        self._runners: list[RunnerClient] = []
        self._started: list[RunnerClient] = []
        self._playing: dict[int, RunnerClient] = {}
        self._serving: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._failure: RunError | None = None
        self._numbers = count()
        self._open_episodes = 0
        self._hosts_each = 1

    async def start(self) -> list[str]:
        """On a joined cluster the slots must be up first, so that their nodes are known."""
        nodes = self._nodes()
        self._hosts_each = math.ceil((self._checked.job.reward.workers or 1) / len(nodes))
        started = await asyncio.gather(*map(self._launch, nodes))
        self._serving = [asyncio.create_task(self._serve_and_replace(runner)) for runner in started]
        return self.arguments

    async def stop(self) -> None:
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)
        try:
            await asyncio.gather(*(runner.stop() for runner in self._runners))
        finally:
            for runner in self._started:
                runner.kill()

    @contextlib.asynccontextmanager
    async def lease(self, episodes: int) -> AsyncIterator[tuple[RunnerClient, int]]:
        """Choose a runner and a number for a group, which is closed when the context ends.

        Training and evaluation together never have more episodes open than the job allows.
        """
        most = self._checked.limits.max_episodes or math.inf
        runner = await self._emptiest(lambda: self._open_episodes + episodes <= most)
        number = next(self._numbers)
        self._playing[number] = runner
        self._open_episodes += episodes
        runner.load += episodes
        try:
            yield runner, number
        finally:
            self._playing.pop(number).order(Runner.close, number)
            self._open_episodes -= episodes
            runner.load -= episodes
            self._changed.set()

    async def ask(self, request: Request, group: int | None = None) -> ScoreReply:
        if group is not None:
            return await self._playing[group].call(Runner.score, group, request, self.arguments)
        async with self._any_runner() as runner:
            return await runner.call(RewardPool.ask, request)

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        async with self._any_runner() as runner:
            method = Runner.advantages if self._checked.rules else RewardPool.advantages
            return await runner.call(method, rewards, lengths)

    @contextlib.asynccontextmanager
    async def _any_runner(self) -> AsyncIterator[RunnerClient]:
        runner = await self._emptiest(lambda: True)
        runner.load += 1
        try:
            yield runner
        finally:
            runner.load -= 1

    async def _emptiest(self, has_room: Callable[[], bool]) -> RunnerClient:
        while not (self._failure or (self._runners and has_room())):
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure
        return min(self._runners, key=lambda runner: runner.load)

    def _nodes(self) -> list[str | None]:
        joined = self._checked.job.cluster.address
        return list(dict.fromkeys(slot.node for slot in self._slots.active if joined and not slot.retired)) or [None]

    async def _launch(self, node: str | None) -> RunnerClient:
        job = self._checked.job
        name = f"runner-{len(self._started)}"
        runner = RunnerClient(name, node, job.cluster.hang_timeout_s)
        self._started.append(runner)
        rules = self._checked.rules
        tokenizer = pickle.dumps(self._checked.model.tokenizer if rules else None)
        setup = job, tokenizer, rules, self._hosts_each, self._logs / f"{name}.log"
        try:
            self.arguments = await asyncio.wait_for(runner.actor.start.remote(*setup), job.cluster.timeout_s)
        except RayTaskError as error:
            raise RunError(
                f"{name} can't load the job's code: {error.cause}. Every node needs those files under the same paths, "
                "and the packages that they import"
            ) from None
        except (RayError, TimeoutError) as error:
            runner.kill()
            return await self._replace(runner, error, charged=True)
        self._runners.append(runner)
        self._changed.set()
        return runner

    async def _serve_and_replace(self, runner: RunnerClient) -> None:
        try:
            while True:
                error = await runner.serve()
                self._runners.remove(runner)
                # A node's runner and slots die together, and only one of them is charged.
                runner = await self._replace(runner, error, charged=not self._faults.recovering)
        except RunError as error:
            self._failure = error
            self._changed.set()

    async def _replace(self, lost: RunnerClient, error: Exception, charged: bool) -> RunnerClient:
        fault = self._faults.found(f"{lost.name} was lost: {cause_of(error)}", charged)
        taken = Counter(runner.node for runner in self._runners)
        runner = await self._launch(min(self._nodes(), key=taken.__getitem__))
        self._faults.settle(fault)
        return runner
