"""A runner's Ray actor. Calls come and answers go in batches, because a Ray call costs far more than a turn's work."""

import asyncio
import contextlib
import os
import pickle
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.job import Job
from trimtab.config.user_code.errors import EnvironmentFailed, RewardError
from trimtab.episodes.hosts.supervisor import HostPool
from trimtab.episodes.rewards.pool import RewardPool, reward_set_of
from trimtab.episodes.runner import Rules, Runner, host_settings
from trimtab.heavy_imports import heavy_imports


class Call(NamedTuple):
    """A method of `Runner`, or of `RewardPool` if the job has no environment, with its arguments."""

    id: int
    method: Callable[..., Awaitable[Any]]
    arguments: tuple[Any, ...]


class RunnerActor:
    async def start(self, job: Job, tokenizer: bytes, rules: Rules | None, hosts: int, log_file: Path) -> list[str]:
        """Load the user's code, and return the names of the arguments that the rewards take.

        The tokenizer is the driver's own, pickled, so that no node's files can give it another chat template.
        """
        self._log = log = log_file.open("ab", buffering=0)
        log.write(f"This is process {os.getpid()}.\n".encode())
        self._answers: dict[int, Any] = {}
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._hosts: HostPool | RewardPool
        self._target: Runner | RewardPool
        if rules is None:
            self._target = self._hosts = RewardPool(reward_set_of(job), hosts, job.reward.timeout_s, log)
            return await self._hosts.start()
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or its threads would take the slots' cores
        with heavy_imports():
            loaded = pickle.loads(tokenizer)
        self._hosts = HostPool(host_settings(job), hosts, log)
        self._target = Runner(job, loaded, rules, self._hosts)
        return await self._hosts.start()

    async def order(self, calls: list[Call]) -> None:
        for call in calls:
            task = asyncio.create_task(self._obey(call))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def poll(self, wait_s: float) -> dict[int, Any]:
        """Return the result or the `RewardError` of each call that has ended. This is also the heartbeat."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), wait_s)
        answers, self._answers = self._answers, {}
        self._news.clear()
        return answers

    async def stop(self) -> None:
        await asyncio.gather(self._hosts.stop(), *([self._target.stop()] if isinstance(self._target, Runner) else []))

    async def _obey(self, call: Call) -> None:
        try:
            answer = await call.method(self._target, *call.arguments)
        except RewardError as error:
            answer = error
        except Exception as error:
            self._log.write(traceback.format_exc().encode())
            answer = EnvironmentFailed(f"its runner raised {error!r:.300}")
        self._answers[call.id] = answer
        self._news.set()
