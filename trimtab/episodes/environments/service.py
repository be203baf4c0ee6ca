"""The `Service` that runs environments in a host. Async calls share one event loop, and `lanes` places sync ones."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable, Coroutine
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from trimtab.config.user_code.errors import EnvironmentFailed, RewardError
from trimtab.episodes.environments import stand_ins
from trimtab.episodes.environments.definitions import (
    CHOOSING_COLUMN,
    SOLE,
    BadEnvironment,
    closer_of,
    load_factories,
    load_tools,
    schema_of,
)
from trimtab.episodes.environments.instance import Instance, ToolResult
from trimtab.episodes.environments.lanes import Lanes
from trimtab.episodes.hosts.main_thread import Deadline, MainThread, TooLate
from trimtab.episodes.rewards.conventions import Request, Reward
from trimtab.episodes.rewards.loading import BadReward
from trimtab.episodes.rewards.reward_set import RewardSet
from trimtab.episodes.rewards.scoring import ScoreReply
from trimtab.episodes.rewards.service import RewardService

Result = TypeVar("Result")

OWN_REWARD = "environment"
"""The name of the environment's own reward, in `reward.weights` and in the records."""
CLOSING_S = 20.0
"""When the process ends, the environments have this long to close."""
CHARACTERS_A_TOKEN = 16
"""Hardly any text has more."""
CUT = "\n[... cut ...]\n"


class EnvironmentSettings(NamedTuple):
    tools: str | None
    factory: str | None
    timeout_s: float
    reward_set: RewardSet
    reward_timeout_s: float
    max_observation_tokens: int
    closing_s: float = CLOSING_S
    failure: type[RewardError] = EnvironmentFailed
    agent: str | None = None
    in_order: bool = False
    """Whether every sync call runs on the main thread, so that their order doesn't depend on timing."""

    @property
    def patience_s(self) -> float:
        return max(self.timeout_s, self.reward_timeout_s)

    def load(self, main_thread: MainThread) -> "EnvironmentService":
        sys.argv = [self.factory or self.tools or ""]
        stand_ins.install()
        return EnvironmentService(self, main_thread)


class Group(NamedTuple):
    environment: str
    instances: list[Instance]
    calls: set[asyncio.Task[Any]]


class EnvironmentService(RewardService):
    """Each public coroutine is a call that the runner may make."""

    def __init__(self, settings: EnvironmentSettings, main_thread: MainThread) -> None:
        self._tools = load_tools(settings.tools)
        self._factories = load_factories(settings.factory)
        super().__init__(settings.reward_set, main_thread, OWN_REWARD)
        self._settings = settings
        self._lanes = Lanes(main_thread, settings.in_order)
        self._groups: dict[int, Group] = {}
        self._idle: dict[str, list[Instance]] = defaultdict(list)  # TRL's kind is made once, and reset often
        self._closing: set[asyncio.Task[None]] = set()

    async def describe(self) -> dict[str, Any]:
        """Make one of each environment, and say what it offers."""
        described = {}
        for number, name in enumerate(self._factories, 1):
            (instance,) = await self._gather(-number, name, 1)
            close = closer_of(instance.environment, instance.takes_steps)
            described[name] = {
                "tools": list(map(schema_of, instance.tools.values())),
                "takes_steps": instance.takes_steps,
                "gives_reward": instance.gives_reward,
                "close_looks_like_a_tool": bool(close and close.__doc__ and not instance.takes_steps),
            }
            await self.close(-number, clean=True)
        return described

    async def open(self, group: int, row: dict[str, Any], episodes: int) -> tuple[str, list[str | None]]:
        """Start a group's episodes. Return the name of their environment, and each one's first observation."""
        name = SOLE if SOLE in self._factories else row.pop(CHOOSING_COLUMN, None)
        if not isinstance(name, str) or name not in self._factories:
            raise BadEnvironment(f"its {CHOOSING_COLUMN!r} is {name!r}, but should be one of {list(self._factories)}")
        instances = await self._gather(group, name, episodes)
        return name, await self._together(group, [instance.reset(deepcopy(row)) for instance in instances])

    async def use_tools(
        self, group: int, index: int, calls: list[dict[str, Any]]
    ) -> list[tuple[str, bool, list[Any] | None]]:
        """Return the fields of each call's `ToolResult`."""
        instance = self._groups[group].instances[index]
        uses = [instance.use_tool(call["name"], call["arguments"]) for call in calls]
        results: list[ToolResult] = await self._together(group, uses)
        return [(self._ends_of(text), failed, items) for text, failed, items in results]

    async def step(self, group: int, index: int, text: str) -> str | None:
        (observation,) = await self._together(group, [self._groups[group].instances[index].step(text)])
        return observation and self._ends_of(observation)

    async def score_episodes(self, group: int, request: dict[str, Any]) -> ScoreReply:
        """`request` has the fields of a `Request`, to which this adds the environments."""
        instances = self._groups[group].instances
        rewards = self._rewards
        if earned := await self._earned(group):
            weight = self._settings.reward_set.weights.get(OWN_REWARD, 1.0)
            rewards = [*rewards, Reward(lambda completions: earned, OWN_REWARD, weight)]
        environments = [instance.environment for instance in instances] if self._settings.factory else None
        scores = await self._score(rewards, replace(Request(**request), environments=environments))
        await self.close(group, clean=True)
        return scores

    async def close(self, group: int, clean: bool = False) -> None:
        """End a group. Only environments of TRL's kind whose episodes ended cleanly are used again."""
        if found := self._groups.pop(group, None):
            for call in found.calls:
                call.cancel()
            for instance in found.instances:
                if clean and not instance.takes_steps:
                    self._idle[found.environment].append(instance)
                else:
                    task = asyncio.create_task(instance.close())
                    self._closing.add(task)
                    task.add_done_callback(self._closing.discard)

    async def close_all(self) -> None:
        for group in list(self._groups):
            await self.close(group)
        await asyncio.gather(*self._closing, *(instance.close() for idle in self._idle.values() for instance in idle))

    async def _earned(self, group: int) -> list[float | None] | None:
        """The environments' own rewards, if they give any."""
        instances = self._groups[group].instances
        earned = await self._together(group, [instance.reward() for instance in instances])
        return earned if instances[0].gives_reward else None

    def _ends_of(self, text: str) -> str:
        """Drop a middle that the runner would cut out anyway, so that it never has to tokenize gigabytes."""
        each = CHARACTERS_A_TOKEN * self._settings.max_observation_tokens
        return text if len(text) <= 2 * each else f"{text[:each]}{CUT}{text[-each:]}"

    async def _gather(self, group: int, name: str, count: int) -> list[Instance]:
        idle = self._idle[name]
        factory = self._factories[name]
        reused = [idle.pop() for _ in range(min(count, len(idle)))]
        new = [Instance(self._tools, self._lanes, self._settings.timeout_s) for _ in range(count - len(reused))]
        self._groups[group] = Group(name, [*reused, *new], set())
        await self._together(group, [instance.make(factory) for instance in new] if factory else [])
        return [*reused, *new]

    async def _together(self, group: int, calls: list[Coroutine[Any, Any, Any]]) -> list[Any]:
        """Run some of a group's calls at once. They are cancelled if the group is closed."""
        under_way = self._groups[group].calls
        tasks = list(map(asyncio.create_task, calls))
        for task in tasks:
            under_way.add(task)
            task.add_done_callback(under_way.discard)
        return await asyncio.gather(*tasks)

    async def _on_main_thread(self, work: Callable[[], Result]) -> Result:
        """A reward that takes too long is interrupted, so that the other groups of this process can go on."""
        self._loop = asyncio.get_running_loop()
        call = stand_ins.SyncCall(work)
        timeout_s = self._settings.reward_timeout_s
        try:
            return await self._main_thread.submit(call.run, "a reward", Deadline(timeout_s, call.queued_s))
        except TooLate:
            raise BadReward(f"it gave no answer in {timeout_s:g} s") from None

    def _run_async(self, work: Coroutine[Any, Any, Result]) -> Result:
        """An async reward shares the environments' loop, to which their clients are tied."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()
