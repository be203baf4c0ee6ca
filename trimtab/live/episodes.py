"""Plays a group's episodes. Each turn goes to a sampler as a rollout of its own, and each reply to the group's runner.

The loop is in the driver, although the environment isn't, so that the scheduler sees every turn. That is why seats,
role moves and lending need no special case for an episode that is under way.
"""

import asyncio
import contextlib
import time
from array import array
from collections.abc import AsyncIterator, Callable

from controller.observation import EpisodeReading
from sampler.rollout import Rollout
from trimtab.cluster.runner_client import RunnerClient
from trimtab.cluster.runner_pool import RunnerPool
from trimtab.config.job import Job
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import Scorer
from trimtab.episodes.runner import Problem, Runner
from trimtab.live.group_store import GroupStore, Played, StoredGroup


class Episodes:
    def __init__(
        self, job: Job, runners: Scorer, dataset: Dataset, groups: GroupStore, turn_ready: Callable[[StoredGroup], None]
    ) -> None:
        """`turn_ready` is called whenever one of a group's turns needs a sampler."""
        assert job.environment and isinstance(runners, RunnerPool)
        self._max_tokens = job.rollout.max_tokens
        self._max_turn_tokens = job.environment.max_turn_tokens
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
        group.finished = [Rollout(group.id, i, array("i", each), self._max_tokens) for i, each in enumerate(prompts)]
        plays = [asyncio.create_task(self._play(runner, group, each, opening_s)) for each in group.finished]
        try:
            group.played = await asyncio.gather(*plays)
        finally:  # a TaskGroup would swallow a cancellation that came just as an episode failed
            for play in plays:
                play.cancel()

    async def _play(self, runner: RunnerClient, group: StoredGroup, episode: Rollout, opening_s: float) -> Played:
        assert group.number is not None
        waits_s = [opening_s]
        calls = 0
        errors: list[str] = []
        while True:
            turn = await self._generate(group, episode)
            episode.add_turn(turn)
            began = time.monotonic()
            answer = await runner.call(Runner.answer, group.number, episode.index, turn.tokens.tolist())
            waits_s.append(time.monotonic() - began)
            calls += answer.tool_calls
            errors += answer.tool_errors
            if answer.tokens is None:
                break
            episode.add_observation(answer.tokens)
        episode.cut_off |= answer.out_of_tokens
        reading = EpisodeReading(len(waits_s) - 1, episode.loss_mask.count(0), waits_s, calls, len(errors))
        return Played(reading, answer.messages or [], errors[-1] if errors else None)

    def _generate(self, group: StoredGroup, episode: Rollout) -> asyncio.Future[Rollout]:
        room = min(self._max_tokens - len(episode.tokens), self._max_turn_tokens or self._max_tokens)
        context = array("i", episode.prompt) + episode.tokens
        turn = Rollout(group.id, episode.index, context, room, is_turn=True, prefix_tag=episode.prefix_tag)
        generated = self._groups.add_turn(turn)
        if group.id in self._groups:  # it may have been removed just now, and this task not yet cancelled
            self._turn_ready(group)
        return generated
