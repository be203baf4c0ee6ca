"""Starts the agent for each episode of a runner, and sees the episode to its end."""

import asyncio
from pathlib import Path
from typing import Any

from trimtab.config.job import Job
from trimtab.config.user_code.errors import EnvironmentFailed, EpisodesLost, PromptTooLong, RewardError
from trimtab.episodes.agents.endpoint import Endpoint
from trimtab.episodes.agents.episode import AgentEpisode, Setup
from trimtab.episodes.agents.service import AgentService, allow_many_connections
from trimtab.episodes.hosts.supervisor import HostProcess
from trimtab.episodes.turns import End


class Players:
    def __init__(self, job: Job, setup: Setup) -> None:
        assert job.environment
        allow_many_connections()
        self.setup = setup
        self._timeout_s = job.environment.timeout_s
        name = Path(job.model.name).name  # the Agents SDK takes what is before a slash for a provider
        self.endpoint = Endpoint(job.environment.host, name, setup.context_tokens)

    async def play(self, episode: AgentEpisode, host: HostProcess, group: int, index: int, row: dict[str, Any]) -> End:
        """Raises `RewardError` if the agent fails. Running out of room is an outcome, even if the agent raises then."""
        endpoint = self.endpoint
        try:
            with endpoint.key_for(episode) as key:
                given = {"base_url": endpoint.base_url, "api_key": key, "model": endpoint.model, "row": row}
                playing = asyncio.ensure_future(host.call(AgentService.play, group, index, given, endpoint.host))
                try:
                    await self._watch(playing, episode, host)
                finally:
                    playing.cancel()
            try:
                playing.result()
            except RewardError as error:
                if isinstance(error, EpisodesLost) or host.lost_groups or not episode.ran_out:
                    raise
            if episode.segments:
                return await episode.end()
            if episode.ran_out:
                raise PromptTooLong(episode.ran_out)
            raise EnvironmentFailed("the agent returned without calling the model at the base_url that it was given")
        finally:
            episode.abort()

    async def _watch(self, playing: asyncio.Future[None], episode: AgentEpisode, host: HostProcess) -> None:
        while not playing.done():
            if (left_s := self._timeout_s - episode.idle_s) <= 0:
                host.retired = True  # a thread can't be stopped, so its process ends with its last group
                raise EnvironmentFailed(
                    f"the agent neither called the model nor returned for environment.timeout_s "
                    f"({self._timeout_s:g} s); an async agent that blocks also holds up the others"
                )
            await asyncio.wait([playing], timeout=left_s)
