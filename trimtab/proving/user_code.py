"""Runs the job's rewards and environments in a host, as a live run does, but waits for every answer.

The simulated clock stands still meanwhile, so how long the user's code really takes decides nothing. Python's
`random` is seeded there, so code that draws from it repeats too.
"""

import asyncio
import random
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

from trimtab.config.job import Job
from trimtab.config.user_code.errors import RewardError
from trimtab.episodes.hosts.supervisor import HostPool, HostProcess
from trimtab.episodes.rewards.conventions import Request
from trimtab.episodes.rewards.pool import RewardPool, Scorer, reward_set_of
from trimtab.episodes.rewards.scoring import ScoreReply
from trimtab.episodes.rewards.service import RewardService
from trimtab.episodes.runner import Runner, host_settings
from trimtab.errors import RunError
from trimtab.preflight.checks import CheckedJob

Result = TypeVar("Result")


class BatchedRewards(RewardPool):
    """Sends the groups that are scored together in one call, because a call costs far more than a simple reward."""

    def __init__(self, job: Job) -> None:
        super().__init__(reward_set_of(job), 1, job.reward.timeout_s)
        self._requests: list[dict[str, Any]] = []

    @property
    def host(self) -> HostProcess:
        return self._hosts.emptiest()

    async def ask(self, request: Request, group: int | None = None) -> ScoreReply:
        index = len(self._requests)
        if not index:
            self._replies = asyncio.create_task(self._ask_together())
        self._requests.append(vars(request))
        try:
            return (await self._replies)[index]
        except RewardError:  # it may be another group's fault
            return await super().ask(request)

    async def _ask_together(self) -> list[ScoreReply]:
        requests = self._requests
        self._requests = []
        return await self._on_idle_host(lambda host: host.call(RewardService.score_many, requests))


class LocalRunner(Scorer):
    """Plays and scores episodes with a runner in this process."""

    def __init__(self, checked: CheckedJob) -> None:
        super().__init__()
        assert checked.rules
        self.numbers = count()
        self._hosts = HostPool(host_settings(checked.job)._replace(in_order=True), 1, None)
        self.runner = Runner(checked.job, checked.model.tokenizer, checked.rules, self._hosts)

    @property
    def host(self) -> HostProcess:
        return self._hosts.emptiest()

    async def start(self) -> None:
        self.arguments = await self._hosts.start()

    async def stop(self) -> None:
        await self._hosts.stop()

    async def ask(self, request: Request, group: int | None = None) -> ScoreReply:
        assert group is not None
        return await self.runner.score(group, request, self.arguments)

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        return await self.runner.advantages(rewards, lengths)


class UserCode:
    def __init__(self, checked: CheckedJob) -> None:
        self.pool = LocalRunner(checked) if checked.job.environment else BatchedRewards(checked.job)
        self._seed = checked.job.train.seed
        self._loop = asyncio.Runner()

    def __enter__(self) -> "UserCode":
        try:
            self._loop.run(self.pool.start())
            self._swap_random_state(random.Random(self._seed).getstate())
        except RewardError as error:
            self.__exit__()
            raise RunError(f"the job's code can't be loaded: {error}") from None
        return self

    def __exit__(self, *_: object) -> None:
        with self._loop:
            self._loop.run(self.pool.stop())

    def wait_for(self, calls: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
        """Make these calls together, and return their results in the order given."""
        loop = self._loop.get_loop()
        tasks = list(map(loop.create_task, calls))
        return loop.run_until_complete(asyncio.gather(*tasks)) if tasks else []

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Give the user's code other random numbers for a while. Afterwards its own go on where they had stopped."""
        earlier = self._swap_random_state(random.Random(seed).getstate())
        yield
        self._swap_random_state(earlier)

    def _swap_random_state(self, state: Iterable[Any]) -> list[Any]:
        async def swap() -> list[Any]:
            return await self.pool.host.call(RewardService.swap_random_state, list(state))

        return self.wait_for([swap()])[0]
