"""Plays a group's episodes. Each turn goes to a sampler as a rollout of its own, and each reply to the group's runner.

This one loop serves tools, environments and agents. It is in the driver, although they aren't, so that the
scheduler sees every turn. That is why seats, role moves and lending need no special case for an episode that is
under way.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from itertools import count

from sampler.rollout import Rollout
from trimtab.cluster.runner_client import RunnerClient
from trimtab.cluster.runner_pool import RunnerPool
from trimtab.config.job import Job
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import Scorer
from trimtab.episodes.runner import Problem, Runner
from trimtab.episodes.turns import Ask, Reply
from trimtab.live.episode import Episode, finish_group
from trimtab.live.group_store import GroupStore, StoredGroup


class Episodes:
    def __init__(
        self, job: Job, runners: Scorer, dataset: Dataset, groups: GroupStore, turn_ready: Callable[[StoredGroup], None]
    ) -> None:
        """`turn_ready` is called whenever one of a group's turns needs a sampler."""
        assert job.environment and isinstance(runners, RunnerPool)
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
        episodes = [Episode(group.id, index) for index in range(self._groups.group_size)]
        waiting_since = [time.monotonic()] * len(episodes)
        keys = count()

        def pass_on(ask: Ask, generated: asyncio.Future[Rollout]) -> None:
            turn = generated.result()
            episodes[ask.episode].add(ask.segment, turn)
            waiting_since[ask.episode] = time.monotonic()
            reply = Reply(ask.episode, ask.segment, turn.tokens.tolist(), turn.logprobs.tolist(), turn.cut_off)
            runner.order(Runner.reply, number, reply)

        events = await runner.call(Runner.begin, number, Problem.of(self._dataset, group.row), len(episodes))
        while True:
            for event in events:
                episode = episodes[event.episode]
                now = time.monotonic()
                waited_s = now - waiting_since[event.episode]
                waiting_since[event.episode] = now
                if isinstance(event, Ask):
                    turn = episode.turn_for(event, next(keys), waited_s)
                    self._generate(group, turn).add_done_callback(partial(pass_on, event))
                else:
                    episode.end(event, waited_s)
            if all(episode.ending for episode in episodes):
                return finish_group(group, episodes)
            events = await runner.call(Runner.events, number)

    def _generate(self, group: StoredGroup, turn: Rollout) -> asyncio.Future[Rollout]:
        generated = self._groups.add_turn(turn)
        if group.id in self._groups:  # it may have been removed just now, and this task not yet cancelled
            self._turn_ready(group)
        return generated
