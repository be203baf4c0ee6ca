"""Scores the held-out set. Its rollouts take a few seats beside training's, so nothing has to stop for them."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from sampler.rollout import Rollout
from trimtab.job import Job
from trimtab.live.scoring import Scoring
from trimtab.preflight.checks import PromptSet
from trimtab.rewards.pool import RewardError
from trimtab.worker.messages import Finished


class Evaluation:
    """One at a time. Like any rollout, each of its own goes on under the weights that arrive meanwhile."""

    def __init__(self, source: PromptSet, job: Job, scoring: Scoring, done: Callable[[dict[str, Any]], None]) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._source, self._job, self._scoring, self._done = source, job, scoring, done
        rows = np.random.default_rng(0).permutation(len(source.dataset)).tolist()
        fitting = ((row, tokens) for row in rows if (tokens := source.prompts.fitting(row)))
        self._prompts = list(islice(fitting, job.eval.max_prompts))
        self._waiting: deque[Rollout] = deque()
        self._running: dict[int, tuple[int, Rollout]] = {}
        self._seated: Counter[int] = Counter()
        self._rewards: list[float | None] = []
        self._began: dict[str, Any] = {}
        self._newest_version = 0

    def begin(self, step: int, time_s: float) -> None:
        """Does nothing while the last one is still under way."""
        if self.idle.is_set():
            self.idle.clear()
            self._began, self._rewards, self._newest_version = {"step": step, "time_s": time_s}, [], step
            longest = self._job.rollout.max_tokens
            self._waiting += (Rollout(-1, index, tokens, longest) for index, (_, tokens) in enumerate(self._prompts))

    def take(self, slot: int, seats: int) -> list[Rollout]:
        taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), seats - self._seated[slot]))]
        self._running |= {rollout.index: (slot, rollout) for rollout in taken}
        self._seated[slot] += len(taken)
        return taken

    def hand_back(self, rollouts: list[Rollout]) -> None:
        for rollout in rollouts:
            self.unseat(rollout.index)
            self._waiting.appendleft(rollout)

    def lost_with(self, slot: int) -> None:
        self.hand_back([rollout for there, rollout in self._running.values() if there == slot])

    def unseat(self, index: int) -> None:
        self._seated[self._running.pop(index)[0]] -= 1

    async def score(self, rollout: Finished) -> None:
        reward = None
        with contextlib.suppress(RewardError):  # counted below, and never a score of 0
            (reward,) = await self._scoring.rewards(self._source, self._prompts[rollout.number][0], [rollout])
        self._rewards.append(reward)
        self._newest_version = max(self._newest_version, rollout.versions[-1])
        if len(self._rewards) == len(self._prompts):
            scored = [reward for reward in self._rewards if reward is not None]
            counts = {"prompts": len(scored), "failed": len(self._rewards) - len(scored)}
            mean = fmean(scored) if scored else None
            self._done(self._began | {"last_step": self._newest_version, "reward_mean": mean, **counts})
            self.idle.set()
