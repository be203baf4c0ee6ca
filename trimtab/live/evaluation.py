"""Scores the held-out set. Each prompt is a group of one rollout, sampled and scored the way a training group is."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np

from trimtab.cluster.sampler_client import SamplerClient
from trimtab.inputs.prompts import Prompts
from trimtab.inputs.suspects import LOSSES_TO_SUSPECT
from trimtab.job import Job
from trimtab.live.group_store import GroupStore, StoredGroup
from trimtab.live.scoring import Scoring
from trimtab.live.tasks import Tasks
from trimtab.rewards.pool import RewardError
from trimtab.worker.messages import Report
from trimtab.worker.sampler_host import SamplerHost

Losses = Counter[tuple[int, int]]
"""How many workers have died with a held-out row, by the evaluation's step and the row. It outlasts an attempt."""


class Evaluation:
    """Runs one evaluation at a time. Training doesn't stop for it, so its rollouts may span several weight versions."""

    def __init__(
        self,
        prompts: Prompts,
        job: Job,
        scoring: Scoring,
        tasks: Tasks,
        done: Callable[[dict[str, Any]], None],
        losses: Losses,
    ) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._source, self._scoring, self._tasks, self._done = prompts, scoring, tasks, done
        rows = np.random.default_rng(0).permutation(len(prompts.dataset)).tolist()
        fitting = ((row, tokens) for row in rows if (tokens := prompts.fitting(row)))
        self._prompts = list(islice(fitting, job.eval.max_prompts))
        self._groups = GroupStore(1, job.rollout.max_tokens)
        self._waiting: deque[int] = deque()
        self._seats_taken: Counter[int] = Counter()
        self._losses = losses
        self._rewards: list[float | None] = []
        self._began: dict[str, Any] = {}
        self._newest_version = 0

    def begin(self, step: int, time_s: float) -> None:
        """Start an evaluation, unless the last one is still under way."""
        if self.idle.is_set():
            self.idle.clear()
            self._began, self._rewards, self._newest_version = {"step": step, "time_s": time_s}, [], step
            for number, (row, prompt) in enumerate(self._prompts, 1):
                if self._losses[step, row] >= LOSSES_TO_SUSPECT:
                    self._count(None)
                else:
                    self._groups.add(-number, row, prompt)  # `is_held_out` goes by the sign
                    self._waiting.append(-number)

    def fill_seats(self, sampler: SamplerClient, seats: int) -> None:
        """Send the sampler waiting prompts, until they take this many of its seats."""
        slot = sampler.number
        if (count := min(len(self._waiting), seats - self._seats_taken[slot])) > 0:
            self._seats_taken[slot] += count
            rollouts = [each for _ in range(count) for each in self._groups.place(self._waiting.popleft(), slot)]
            sampler.order(SamplerHost.generate, rollouts)

    def take_report(self, slot: int, report: Report) -> int:
        """Take the held-out rollouts of a sampler's report, and return how many of them have finished."""
        finished, handed_back = self._groups.finish(report.finished), self._groups.hand_back(report.handed_over or ())
        self._seats_taken[slot] -= len(finished) + len(handed_back)
        self._waiting.extendleft(handed_back)
        for group in finished:
            self._tasks.spawn("scoring the held-out set", self._score(self._groups.remove(group.id)))
        return len(finished)

    def lost_with(self, slot: int) -> None:
        """A prompt that keeps being on a sampler as it dies may be the cause, so it counts as failed."""
        self._seats_taken[slot] = 0
        for group in self._groups.on(slot):
            self._losses[key := (self._began["step"], group.row)] += 1
            if self._losses[key] >= LOSSES_TO_SUSPECT:
                self._groups.remove(group.id)
                self._count(None)
        self._waiting.extendleft(self._groups.lost_with(slot))

    async def _score(self, group: StoredGroup) -> None:
        reward = None
        with contextlib.suppress(RewardError):  # a failure is counted below, and is never a score of 0
            (reward,) = await self._scoring.rewards(self._source, group)
        self._newest_version = max(self._newest_version, group.finished[0].versions[-1])
        self._count(reward)

    def _count(self, reward: float | None) -> None:
        self._rewards.append(reward)
        if len(self._rewards) == len(self._prompts):
            scored = [reward for reward in self._rewards if reward is not None]
            counts = {"prompts": len(scored), "failed": len(self._rewards) - len(scored)}
            mean = fmean(scored) if scored else None
            self._done(self._began | {"last_step": self._newest_version, "reward_mean": mean, **counts})
            self.idle.set()
