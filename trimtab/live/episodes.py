"""Plays a group's episodes. Each turn goes to a sampler as a rollout of its own, and each reply to the group's runner.

The loop is in the driver, although the environment isn't, so that the scheduler sees every turn. That is why seats,
role moves and lending need no special case for an episode that is under way.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from sampler.rollout import Rollout
from trimtab.cluster.runner_client import RunnerClient
from trimtab.cluster.runner_pool import RunnerPool
from trimtab.config.job import Job
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import Scorer
from trimtab.episodes.runner import Problem, Runner
from trimtab.live.episode import Episode, open_episodes
from trimtab.live.group_store import GroupStore, Played, StoredGroup


class Episodes:
    def __init__(
        self, job: Job, runners: Scorer, dataset: Dataset, groups: GroupStore, turn_ready: Callable[[StoredGroup], None]
    ) -> None:
        """`turn_ready` is called whenever one of a group's turns needs a sampler."""
        assert job.environment and isinstance(runners, RunnerPool)
        self._job = job
        self._runners = runners
        self._dataset = dataset
        self._groups = groups
        self._turn_ready = turn_ready

    @contextlib.asynccontextmanager
    async def played(self, group: StoredGroup) -> AsyncIterator[None]:
        """Play the group to its end, or raise `RewardError`. Its environments stay open inside, for the rewards."""
        try:
            async with self._runners.lease(self._groups.group_size) as (runner, group.number):
                await self._play_all(runner, group, group.number)
                yield
        finally:
            group.playing = None

    async def _play_all(self, runner: RunnerClient, group: StoredGroup, number: int) -> None:
        began = time.monotonic()
        problem = Problem.of(self._dataset, group.row)
        prompts = await runner.call(Runner.open, number, problem, self._groups.group_size)
        opening_s = time.monotonic() - began
        episodes = open_episodes(self._job, group, prompts, opening_s)
        plays = [asyncio.create_task(self._play(runner, group, each)) for each in episodes]
        try:
            group.played = await asyncio.gather(*plays)
        finally:  # a TaskGroup would swallow a cancellation that came just as an episode failed
            for play in plays:
                play.cancel()

    async def _play(self, runner: RunnerClient, group: StoredGroup, episode: Episode) -> Played:
        assert group.number is not None
        while not episode.played:
            turn = await self._generate(group, episode.next_turn())
            began = time.monotonic()
            answer = await runner.call(Runner.answer, group.number, turn.index, turn.tokens.tolist())
            episode.add(turn, answer, time.monotonic() - began)
        return episode.played

    def _generate(self, group: StoredGroup, turn: Rollout) -> asyncio.Future[Rollout]:
        generated = self._groups.add_turn(turn)
        if group.id in self._groups:  # it may have been removed just now, and this task not yet cancelled
            self._turn_ready(group)
        return generated
