"""A pool of scoring processes. An error, a timeout or a NaN fails the whole group, and never counts as a score of 0."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import IO, Any, TypeVar

from trimtab.inputs.dataset import Dataset
from trimtab.job import ENVIRONMENTS_REWARD, Job
from trimtab.rewards.recipe import Recipe
from trimtab.rewards.scoring import Scores

START_TIMEOUT_S = 300.0
STOP_TIMEOUT_S = 5.0
TIMED_GROUPS = 32

Result = TypeVar("Result")
Tokens = Sequence[Sequence[int]]
Conversations = list[list[dict[str, Any]]]


class RewardError(Exception):
    pass


class RewardDeclined(RewardError):
    """A TRL reward returned None: it works, but has no score for this group."""


class RewardWorker:
    def __init__(self, recipe: Recipe, log: IO[bytes] | None) -> None:
        self._recipe, self._log = json.dumps(recipe), log
        self._process: asyncio.subprocess.Process | None = None
        self._lifeline, self._request_id = -1, 0

    async def start(self) -> list[str]:
        """Starts the process, and returns the names of the arguments that the reward takes."""
        await self.stop()
        theirs, self._lifeline = os.pipe()
        try:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-u", "-m", "trimtab.rewards.worker", self._recipe, str(theirs)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=self._log or asyncio.subprocess.DEVNULL,
                pass_fds=[theirs],
                limit=2**26,
                start_new_session=True,  # Ctrl-C doesn't reach it, and its children can be killed with it
            )
            arguments: list[str] = (await self._exchange(0, b"", START_TIMEOUT_S))["arguments"]
        except BaseException as error:
            await self.stop()
            if isinstance(error, OSError):
                raise RewardError(f"its process can't be started: {error}") from error
            raise
        finally:
            os.close(theirs)
        return arguments

    async def ask(self, request: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        if self._process is None or self._process.returncode is not None:
            await self.start()
        self._request_id += 1
        line = f"{json.dumps(request | {'id': self._request_id}, default=str)}\n".encode()
        return await self._exchange(self._request_id, line, timeout_s)

    async def stop(self) -> None:
        process, lifeline, self._process, self._lifeline = self._process, self._lifeline, None, -1
        if lifeline >= 0:
            os.close(lifeline)
        if process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(TimeoutError):  # a daemon that the reward started may keep the pipes open
                await asyncio.wait_for(process.wait(), STOP_TIMEOUT_S)

    async def _exchange(self, request_id: int, request: bytes, timeout_s: float) -> dict[str, Any]:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(request)
        reply: dict[str, Any] = {}
        try:
            async with asyncio.timeout(timeout_s):
                while reply.get("id") != request_id:  # a reward that forks can answer an earlier request twice
                    reply = json.loads(await self._process.stdout.readline())
        except (TimeoutError, ValueError) as error:
            await self.stop()
            late = isinstance(error, TimeoutError)
            raise RewardError(f"it gave no answer in {timeout_s:g} s" if late else "its process died") from None
        if "error" in reply:
            raise (RewardDeclined if reply.get("declined") else RewardError)(reply["error"])
        return reply


def recipe_of(job: Job) -> Recipe:
    advantage = job.algorithm.advantage
    own = advantage if advantage and ":" in advantage else None
    sole = {} if job.reward.function == ENVIRONMENTS_REWARD else {"": job.reward.function}
    return Recipe(job.reward.functions or sole, job.reward.weights or {}, own)


def rewards_in_words(job: Job) -> str:
    """Names the keys that say what a scoring process loads, for the start of an error message."""
    reward, own = job.reward, recipe_of(job).advantage
    named = (
        f"reward.functions ({', '.join(reward.functions)})"
        if reward.functions
        else f"reward.function {reward.function!r}"
    )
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
        """The mean time that a worker took for each of the latest groups."""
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
        request = {
            "source": dataset.locate(row)[0].source,
            "prompt": dataset.prompt(row),
            "answer": dataset.answer(row),
            "row": dataset.row(row),
            "responses": responses,
            "response_ids": list(map(list, ids)) if "completion_ids" in self.arguments else [],
            "prompt_text": text,
            "progress": self._progress,
            "conversations": conversations,
        }
        reply = await self.ask(request, group)
        self._work_s.append(reply["work_s"])
        return Scores(reply["rewards"], reply["metrics"])

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        """Calls the user's own advantage function on one group."""
        return list((await self.ask({"rewards": rewards, "lengths": lengths}))["advantages"])

    @abstractmethod
    async def ask(self, request: dict[str, Any], group: int | None = None) -> dict[str, Any]:
        """Returns a scoring process's reply, or raises `RewardError`."""


class RewardPool(Scorer):
    def __init__(self, function: str | Recipe, workers: int, timeout_s: float, log: IO[bytes] | None = None) -> None:
        super().__init__()
        recipe = Recipe({"": function}, {}) if isinstance(function, str) else function
        self._workers = [RewardWorker(recipe, log) for _ in range(workers)]
        self._idle: asyncio.Queue[RewardWorker] = asyncio.Queue()
        self._busy: set[asyncio.Task[Any]] = set()
        self._timeout_s, self._stopped = timeout_s, False

    async def start(self) -> list[str]:
        """Starts the workers, and returns the reward's argument names. They include "answer" if it needs answers."""
        starts = [self._tracked(worker.start()) for worker in self._workers]
        self.arguments, *_ = await asyncio.gather(*starts)
        for worker in self._workers:
            self._idle.put_nowait(worker)
        return self.arguments

    async def stop(self) -> None:
        self._stopped = True
        for task in self._busy:
            task.cancel()
        await asyncio.gather(*self._busy, return_exceptions=True)
        await asyncio.gather(*(worker.stop() for worker in self._workers))

    async def ask(self, request: dict[str, Any], group: int | None = None) -> dict[str, Any]:
        worker = await self._idle.get()
        # Finish the exchange even if the caller is cancelled, or its work would count against the next group's time.
        exchange = self._tracked(self._ask_of(worker, request))
        exchange.add_done_callback(lambda _: self._idle.put_nowait(worker))
        await asyncio.wait([exchange])
        if exchange.cancelled():
            raise RewardError("the pool has stopped")
        return exchange.result()

    async def _ask_of(self, worker: RewardWorker, request: dict[str, Any]) -> dict[str, Any]:
        if self._stopped:
            raise RewardError("the pool has stopped")
        started = time.monotonic()
        return await worker.ask(request, self._timeout_s) | {"work_s": time.monotonic() - started}

    def _tracked(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._busy.add(task)
        task.add_done_callback(self._busy.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # mark any error as retrieved
        return task
