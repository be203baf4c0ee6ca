"""Puts groups to the user's rewards. An error, a timeout or a NaN fails the whole group, and is never a score of 0."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import IO, Any, TypeVar

from trimtab.config.job import ENVIRONMENTS_REWARD, Job
from trimtab.config.user_code.errors import RewardError
from trimtab.data.dataset import Dataset
from trimtab.episodes.hosts.supervisor import HostPool, HostProcess
from trimtab.episodes.rewards.conventions import Request
from trimtab.episodes.rewards.reward_set import RewardSet
from trimtab.episodes.rewards.scoring import ScoreReply, Scores
from trimtab.episodes.rewards.service import RewardService, RewardSettings

TIMED_GROUPS = 32

Result = TypeVar("Result")
Tokens = Sequence[Sequence[int]]
Conversations = list[list[dict[str, Any]]]


def reward_set_of(job: Job) -> RewardSet:
    advantage = job.algorithm.advantage
    own = advantage if advantage and ":" in advantage else None
    sole = {} if job.reward.function == ENVIRONMENTS_REWARD else {"": job.reward.function}
    return RewardSet(job.reward.functions or sole, job.reward.weights or {}, own)


def rewards_in_words(job: Job) -> str:
    """Names the keys that say what a host loads, for the start of an error message."""
    reward = job.reward
    own = reward_set_of(job).advantage
    if reward.functions:
        named = f"reward.functions ({', '.join(reward.functions)})"
    else:
        named = f"reward.function {reward.function!r}"
    return f"{named} or algorithm.advantage {own!r}" if own else named


class Scorer(ABC):
    """Puts groups to the user's rewards, wherever those run."""

    def __init__(self) -> None:
        self._work_s: deque[float] = deque(maxlen=TIMED_GROUPS)
        self.arguments: list[str] = []
        """The names of the arguments that the reward takes, once it has been loaded."""
        self.set_progress(step=0, max_steps=1, epoch=0.0)

    @property
    def group_s(self) -> float:
        """The mean time that a host took for each of the latest groups."""
        return sum(self._work_s) / max(1, len(self._work_s))

    def set_progress(self, step: int, max_steps: int | None, epoch: float) -> None:
        """Sets the values that TRL rewards see in `trainer_state`."""
        self._progress = {"global_step": step, "max_steps": max_steps, "epoch": epoch}

    async def score(
        self,
        dataset: Dataset,
        row: int,
        responses: list[str],
        ids: Tokens | None = None,
        text: str = "",
        conversations: Conversations | None = None,
    ) -> list[float]:
        return (await self.score_in_parts(dataset, row, responses, ids, text, conversations=conversations)).rewards

    async def score_in_parts(
        self,
        dataset: Dataset,
        row: int,
        responses: list[str],
        ids: Tokens | None = None,
        text: str = "",
        group: int | None = None,
        conversations: Conversations | None = None,
    ) -> Scores:
        """Scores one group. `text` is the prompt as the model saw it. Without the responses' token `ids`, as in the
        check before a run, each byte stands for a token. `group` is its runner's number for it, if it has one.
        `conversations` has each response as messages, if it has been parsed."""
        ids = [each.encode(errors="replace") for each in responses] if ids is None else ids
        request = Request(
            source=dataset.locate(row)[0].source,
            prompt=dataset.prompt(row),
            answer=dataset.answer(row),
            row=dataset.row(row),
            responses=responses,
            response_ids=list(map(list, ids)) if "completion_ids" in self.arguments else [],
            prompt_text=text,
            progress=self._progress,
            conversations=conversations,
        )
        reply = await self.ask(request, group)
        self._work_s.append(reply["work_s"])
        return Scores(reply["rewards"], reply["metrics"])

    @abstractmethod
    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        """Calls the user's own advantage function on one group."""

    @abstractmethod
    async def ask(self, request: Request, group: int | None = None) -> ScoreReply:
        """Returns what a host's `score` makes of the request, or raises `RewardError`."""


class RewardPool(Scorer):
    """The rewards of a job without an environment. Each host scores one group at a time."""

    def __init__(self, function: str | RewardSet, hosts: int, timeout_s: float, log: IO[bytes] | None = None) -> None:
        super().__init__()
        reward_set = RewardSet({"": function}, {}) if isinstance(function, str) else function
        self._hosts = HostPool(RewardSettings(reward_set, timeout_s), hosts, log)
        self._idle_hosts = asyncio.Semaphore(hosts)
        self._numbers = count()
        self._busy: set[asyncio.Task[Any]] = set()
        self._timeout_s = timeout_s
        self._stopped = False

    async def start(self) -> list[str]:
        """Starts the hosts, and returns the reward's argument names. They include "answer" if it needs answers."""
        self.arguments = await self._hosts.start()
        return self.arguments

    async def stop(self) -> None:
        self._stopped = True
        await self._hosts.stop()
        await asyncio.gather(*self._busy, return_exceptions=True)

    async def ask(self, request: Request, group: int | None = None) -> ScoreReply:
        async def timed(host: HostProcess) -> ScoreReply:
            started = time.monotonic()
            reply = await host.call(RewardService.score, vars(request))
            reply["work_s"] = time.monotonic() - started  # the host takes no other group for the whole round trip
            return reply

        return await self._on_idle_host(timed)

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        return await self._on_idle_host(lambda host: host.call(RewardService.advantages, rewards, lengths))

    async def _on_idle_host(self, work: Callable[[HostProcess], Awaitable[Result]]) -> Result:
        """The call is finished even if its caller is cancelled, or it would count against the next group's time."""
        await self._idle_hosts.acquire()
        task = asyncio.create_task(self._in_time(work))
        self._busy.add(task)
        task.add_done_callback(self._finished)
        await asyncio.wait([task])
        return task.result()

    async def _in_time(self, work: Callable[[HostProcess], Awaitable[Result]]) -> Result:
        if self._stopped:
            raise RewardError("the pool has stopped")
        host = self._hosts.emptiest()
        number = next(self._numbers)
        host.groups.add(number)
        try:
            await host.started()
            async with asyncio.timeout(self._timeout_s):
                return await work(host)
        except TimeoutError:
            await host.stop()
            raise RewardError(f"it gave no answer in {self._timeout_s:g} s") from None
        finally:
            self._hosts.release(host, number)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._busy.discard(task)
        self._idle_hosts.release()
        if not task.cancelled():
            task.exception()  # mark any error as retrieved
