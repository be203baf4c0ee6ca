"""Runs the job's rewards and environments in a host, as a live run does, but waits for every answer.

The simulated clock stands still meanwhile, so how long the user's code really takes decides nothing.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from itertools import count
from typing import Any, TypeVar

from trimtab.config.user_code.errors import RewardError
from trimtab.episodes.hosts.supervisor import HostPool
from trimtab.episodes.rewards.conventions import Request
from trimtab.episodes.rewards.pool import RewardPool, Scorer, reward_set_of
from trimtab.episodes.rewards.scoring import ScoreReply
from trimtab.episodes.runner import Runner, host_settings
from trimtab.errors import RunError
from trimtab.preflight.checks import CheckedJob

Result = TypeVar("Result")


class LocalRunner(Scorer):
    """Plays and scores episodes with a runner in this process."""

    def __init__(self, checked: CheckedJob) -> None:
        super().__init__()
        assert checked.rules
        self.numbers = count()
        self._hosts = HostPool(host_settings(checked.job), 1, None)
        self.runner = Runner(checked.job, checked.model.tokenizer, checked.rules, self._hosts)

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
        job = checked.job
        self.pool = LocalRunner(checked) if job.environment else RewardPool(reward_set_of(job), 1, job.reward.timeout_s)
        self._loop = asyncio.Runner()

    def __enter__(self) -> "UserCode":
        try:
            self._loop.run(self.pool.start())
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
