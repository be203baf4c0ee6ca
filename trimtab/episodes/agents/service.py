"""The `Service` that runs the user's agent in a host."""

import inspect
import os
import resource
import sys
from copy import deepcopy
from functools import partial
from typing import Any

from trimtab.config.user_code.loading import load_named
from trimtab.episodes.environments import stand_ins
from trimtab.episodes.environments.definitions import BadEnvironment
from trimtab.episodes.environments.service import EnvironmentService, EnvironmentSettings
from trimtab.episodes.hosts.main_thread import MainThread
from trimtab.episodes.rewards.scoring import numbers_of

ARGUMENTS = ("base_url", "api_key", "model", "row")
NO_UPLOADS = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
"""The Agents SDK would send every conversation to OpenAI. A user who wants such uploads sets these."""
ENDLESS_S = 1e9
"""An agent's time includes its waits for the model, so it is its runner that tells when it hangs."""


class AgentSettings(EnvironmentSettings):
    def load(self, main_thread: MainThread) -> "AgentService":
        sys.argv = [self.agent or ""]
        for name, value in NO_UPLOADS.items():
            os.environ.setdefault(name, value)
        allow_many_connections()
        stand_ins.install()
        return AgentService(self, main_thread)


class AgentService(EnvironmentService):
    def __init__(self, settings: AgentSettings, main_thread: MainThread) -> None:
        super().__init__(settings._replace(timeout_s=ENDLESS_S), main_thread)
        self._agent = load_named(settings.agent or "", "function")
        self._takes = _arguments_of(self._agent)
        self._returned: dict[int, dict[int, float | None]] = {}
        """For each group, what the agent returned in each episode in which it didn't raise."""

    async def play(self, group: int, index: int, given: dict[str, Any], host: str) -> None:
        """`given` has every one of `ARGUMENTS`, and `host` is the endpoint's."""
        _bypass_proxies(host)
        instance = self._groups[group].instances[index]
        returned = self._returned.setdefault(group, {})
        agent = partial(self._agent, **{name: deepcopy(given[name]) for name in self._takes})
        (result,) = await self._together(group, [instance.run(agent)])
        reward = None if result is None else numbers_of([result])
        if result is not None and not reward:
            raise BadEnvironment(f"the agent returned {result!r:.100}, but should return a finite number or None")
        if result is None and not self._rewards:
            raise BadEnvironment("the agent returned None, so the job needs a reward.function")
        returned[index] = reward[0] if reward else None

    async def close(self, group: int, clean: bool = False) -> None:
        self._returned.pop(group, None)
        await super().close(group, clean)

    async def _earned(self, group: int) -> list[float | None] | None:
        """An agent that raised because it had run out of room gets 0, or its group's lowest reward if that is less."""
        returned = self._returned.get(group, {})
        rewards = [each for each in returned.values() if each is not None]
        if self._rewards and not rewards:
            return None
        lowest = min([0.0, *rewards])
        return [returned.get(index, lowest) for index in range(len(self._groups[group].instances))]


def allow_many_connections() -> None:
    """Each episode in flight has a socket open at both ends, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _arguments_of(agent: Any) -> list[str]:
    if not callable(agent):
        raise BadEnvironment(f"environment.agent should name a function, but it is {agent!r:.100}")
    parameters = inspect.signature(agent).parameters.values()
    for each in parameters:
        is_required = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_required and each.name not in ARGUMENTS:
            raise BadEnvironment(f"the agent needs {each.name!r}, but it is given only {', '.join(ARGUMENTS)}")
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return [name for name in ARGUMENTS if takes_all or name in (each.name for each in parameters)]


def _bypass_proxies(host: str) -> None:
    """A client would send its calls, and its key, to the proxy that the environment names."""
    hosts = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if hosts != "*" and host not in hosts.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{hosts},{host}".lstrip(",")
