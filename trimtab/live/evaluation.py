"""Scores the held-out sets. Each prompt's responses are a group, sampled and scored the way a training group is.

Unless `eval.overlap` is set the trainer waits, and the wait counts toward `train.max_time_s`. With it, an evaluation
takes a quarter of each sampler's seats.
"""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import count, cycle, islice
from typing import Any

from trimtab.cluster.sampler_client import SamplerClient
from trimtab.cluster.worker.messages import Report, is_held_out
from trimtab.cluster.worker.sampler_role import SamplerRole
from trimtab.config.job import DEFAULT_CONCURRENCY, Job
from trimtab.config.user_code.errors import EpisodesLost, PromptTooLong, RewardError
from trimtab.data.held_out import HeldOut, HeldOutSample
from trimtab.episodes.hosts.supervisor import FREE_LOSSES
from trimtab.live.episodes import Episodes
from trimtab.live.group_store import GroupStore, StoredGroup
from trimtab.live.pass_rates import Rewards, SetResult, summed_up
from trimtab.live.prompts.suspects import LOSSES_TO_SUSPECT
from trimtab.live.rollout_log import Kept, RolloutLog
from trimtab.live.scoring import Scoring
from trimtab.live.tasks import Tasks

Losses = Counter[tuple[int, int]]
"""How many workers have died with a held-out row, by the evaluation's step and the row. It outlasts an attempt."""


def seats_for_waiting(job: Job, concurrency: int) -> int:
    """A sampler's seats in an evaluation that the run waits for. The controller may have left very few, as they suffice
    for a small batch."""
    return max(concurrency, min(job.start.concurrency or DEFAULT_CONCURRENCY, job.rollout.max_concurrency))


class Evaluation:
    """Runs one evaluation at a time. Whoever begins one holds the weights still until it is done, if they must."""

    def __init__(
        self,
        held_out: HeldOut,
        job: Job,
        scoring: Scoring,
        tasks: Tasks,
        done: Callable[[dict[str, Any]], None],
        losses: Losses,
        rollouts: RolloutLog,
    ) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._held_out = held_out
        self._scoring = scoring
        self._tasks = tasks
        self._done = done
        self._settings = job.eval
        self._prompts = [each for sample in held_out.samples.values() for each in sample.tokens.items()]
        self._groups = GroupStore(
            job.eval.samples, job.rollout.max_tokens, job.eval.temperature, job.eval.top_p, job.eval.top_k
        )
        self._waiting: deque[int] = deque()
        self._seats_taken: Counter[int] = Counter()
        self._losses = losses
        self._rollouts = rollouts
        self._kept: list[Kept] = []
        """They are logged with the score, so that a checkpoint has all of an evaluation's or none."""
        self._rewards: dict[int, Rewards] = {}
        self._too_long: set[int] = set()
        """The rows of this evaluation whose prompts an environment's first observation made too long."""
        self.step = 0
        """The step of the evaluation that is under way, or of the last one."""
        self._began_s = 0.0
        self._newest_version = 0
        self._ids = count(-1, -1)  # `is_held_out` goes by the sign
        self.sampler_at: Callable[[int], SamplerClient | None] = lambda _: None
        """Gives a slot's sampler, if that may take held-out turns now."""
        self._homes: dict[int, int] = {}
        self._episodes = None
        if job.environment:
            self._episodes = Episodes(job, scoring.pool, held_out.dataset, self._groups, self._turn_ready)
            self._room = asyncio.Semaphore(max(1, job.environment.max_episodes // 2 // job.eval.samples))

    def begin(self, step: int, time_s: float) -> None:
        """Start an evaluation, unless the last one is still under way."""
        if self.idle.is_set():
            self.idle.clear()
            self._began_s = time_s
            self._rewards = {}
            self._homes = {}
            self._too_long.clear()
            self.step = self._newest_version = step
            for row, prompt in self._prompts:
                if self._losses[step, row] >= LOSSES_TO_SUSPECT:
                    self._count(row, None)
                elif self._episodes:
                    self._tasks.spawn("playing held-out episodes", self._play(self._episodes, row))
                else:
                    self._waiting.append(next(self._ids))
                    self._groups.add(self._waiting[-1], row, prompt)

    def fill_seats(self, sampler: SamplerClient, seats: int) -> None:
        """Send the sampler waiting prompts, until they take this many of its seats."""
        while self._waiting and self._seats_taken[sampler.number] < seats:
            self._send(self._waiting.popleft(), sampler)

    def deal(self, samplers: Sequence[SamplerClient]) -> None:
        """Send all waiting prompts to these samplers in turn, so that timing has no say in where each goes."""
        for sampler in islice(cycle(samplers), len(self._waiting)):
            self._send(self._waiting.popleft(), sampler)

    def take_report(self, slot: int, report: Report) -> int:
        """Take the held-out rollouts of a sampler's report, and return how many of them have finished."""
        finished = self._groups.finish(report.finished)
        handed_back = self._groups.hand_back(report.handed_over or ())
        ended = sum(map(is_held_out, report.finished))
        self._seats_taken[slot] -= ended + sum(map(is_held_out, report.handed_over or ()))
        self._waiting.extendleft(handed_back)
        for group in finished:
            self._tasks.spawn("scoring the held-out set", self._score(self._groups.remove(group.id)))
        return ended

    def lost_with(self, slot: int) -> None:
        """A prompt that keeps being on a sampler as it dies may be the cause, so it counts as failed."""
        self._seats_taken[slot] = 0
        for group in self._groups.on(slot):
            self._losses[self.step, group.row] += 1
            if self._losses[self.step, group.row] >= LOSSES_TO_SUSPECT:
                self._groups.remove(group.id)
                self._count(group.row, None)
        self._waiting.extendleft(self._groups.lost_with(slot))

    def _send(self, group_id: int, sampler: SamplerClient) -> None:
        if group_id in self._groups and (rollouts := self._groups.place(group_id, sampler.number)):
            self._seats_taken[sampler.number] += len(rollouts)
            self._homes[group_id] = sampler.number
            sampler.order(SamplerRole.generate, rollouts)

    def _turn_ready(self, group: StoredGroup) -> None:
        if group.id in self._homes and (sampler := self.sampler_at(self._homes[group.id])):
            self._send(group.id, sampler)
        else:
            self._waiting.append(group.id)

    async def _play(self, episodes: Episodes, row: int) -> None:
        async with self._room:
            for tries_left in reversed(range(1 + FREE_LOSSES)):
                group = self._groups.add_episodes(next(self._ids), row)
                group.playing = asyncio.current_task()
                rewards = None
                lost = False
                try:
                    async with episodes.played(group):
                        rewards = await self._rewards_of(group)
                except PromptTooLong:
                    self._too_long.add(row)
                except RewardError as error:
                    lost = isinstance(error, EpisodesLost)
                self._groups.remove(group.id)
                if not (lost and tries_left):
                    break
        self._count(row, rewards)

    async def _score(self, group: StoredGroup) -> None:
        rewards = None
        with contextlib.suppress(RewardError):  # a failure is counted, and is never a score of 0
            rewards = await self._rewards_of(group)
        self._count(group.row, rewards)

    async def _rewards_of(self, group: StoredGroup) -> list[float]:
        self._newest_version = max(self._newest_version, *(max(rollout.versions) for rollout in group.finished))
        rewards = (await self._scoring.rewards(self._held_out.prompts, group)).rewards
        self._kept += self._rollouts.chosen(self.step, self._held_out.dataset, group, rewards, held_out=True)
        return rewards

    def _count(self, row: int, rewards: Rewards) -> None:
        self._rewards[row] = rewards
        if len(self._rewards) == len(self._prompts):
            sets = {name: self._result_of(sample) for name, sample in self._held_out.samples.items()}
            figures = summed_up(sets, self._settings.samples, self._settings.pass_reward)
            self._rollouts.add(self._kept)
            self._kept = []
            self.idle.set()
            self._done({"step": self.step, "time_s": self._began_s, "last_step": self._newest_version} | figures)

    def _result_of(self, sample: HeldOutSample) -> SetResult:
        sampled = [row for row in sample.tokens if row not in self._too_long]
        scored = [row for row in sampled if self._rewards[row] is not None]
        return SetResult(
            rewards=[self._rewards[row] for row in sampled],
            too_long=sample.too_long + len(sample.tokens) - len(sampled),
            unusable=sample.unusable,
            in_training=len(self._held_out.in_training.intersection(scored)),
        )
