"""The `Service` that runs rewards in a host, on its main thread and one group at a time, so `signal.alarm` works."""

import asyncio
import random
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from trimtab.config.user_code.errors import BadCode, RewardDeclined, RewardError, describe
from trimtab.episodes.hosts.forks import failing_if_a_fork_escapes
from trimtab.episodes.hosts.main_thread import MainThread
from trimtab.episodes.hosts.protocol import Service
from trimtab.episodes.rewards.conventions import Request, Reward
from trimtab.episodes.rewards.reward_set import RewardSet
from trimtab.episodes.rewards.scoring import Declined, ScoreReply, score_group

Result = TypeVar("Result")


class RewardSettings(NamedTuple):
    reward_set: RewardSet
    patience_s: float
    closing_s: float = 0.0
    failure: type[RewardError] = RewardError

    def load(self, main_thread: MainThread) -> "RewardService":
        sys.argv = list(self.reward_set.functions.values())[:1]
        return RewardService(self.reward_set, main_thread)


class RewardService(Service):
    def __init__(self, reward_set: RewardSet, main_thread: MainThread, *also_weighted: str) -> None:
        self._rewards = reward_set.load_rewards(*also_weighted)
        self._advantage = reward_set.load_advantage()
        self.arguments = list({argument: None for reward in self._rewards for argument in reward.arguments()})
        self._main_thread = main_thread
        self._own_loop = asyncio.Runner()  # a reward's HTTP client or semaphore is tied to the loop that first used it

    async def score(self, request: dict[str, Any]) -> ScoreReply:
        """`request` has the fields of a `Request`."""
        return await self._score(self._rewards, Request(**request))

    async def score_many(self, requests: list[dict[str, Any]]) -> list[ScoreReply]:
        """Score several groups in one call. If one of them fails, they all do."""
        groups = [Request(**request) for request in requests]
        return await self._on_main_thread(_guarded(lambda: [self._timed(self._rewards, each) for each in groups]))

    async def swap_random_state(self, state: list[Any]) -> list[Any]:
        """Set the state of Python's `random`, and return the one that it had."""
        earlier = random.getstate()
        version, words, gauss = state
        random.setstate((version, tuple(words), gauss))
        return list(earlier)

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        advantage = self._advantage
        assert advantage
        return await self._on_main_thread(_guarded(lambda: advantage(rewards, lengths)))

    async def _score(self, rewards: list[Reward], request: Request) -> ScoreReply:
        return await self._on_main_thread(_guarded(lambda: self._timed(rewards, request)))

    def _timed(self, rewards: list[Reward], request: Request) -> ScoreReply:
        began = time.monotonic()
        scores = score_group(rewards, request, self._run_async)
        return ScoreReply(rewards=scores.rewards, metrics=scores.metrics, work_s=time.monotonic() - began)

    async def _on_main_thread(self, work: Callable[[], Result]) -> Result:
        """It needs no deadline here: this process has one group, and its pool ends it if that takes too long."""
        return await self._main_thread.submit(work, "a reward")

    def _run_async(self, work: Coroutine[Any, Any, Result]) -> Result:
        return self._own_loop.run(work)


def _guarded(work: Callable[[], Result]) -> Callable[[], Result]:
    """Turn whatever the user's code raises into its description, as asyncio can't pass on such as `SystemExit`."""
    work = failing_if_a_fork_escapes(work)

    def guarded() -> Result:
        try:
            return work()
        except Declined as error:
            raise RewardDeclined(str(error)) from None
        except BaseException as error:
            raise BadCode(describe(error)) from None

    return guarded
