"""One episode's side of the user's code: an environment, its tools, and the thread on which their sync calls run."""

import asyncio
import inspect
import json
import os
import traceback
from collections.abc import Awaitable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from trimtab.config.user_code.errors import BadCode, Hung, describe
from trimtab.config.user_code.loading import Function, name_of
from trimtab.episodes.environments.definitions import BadEnvironment, by_name, closer_of, methods_as_tools, takes_steps
from trimtab.episodes.environments.lanes import Habits, Lanes, insists_on_main_thread
from trimtab.episodes.environments.stand_ins import SyncCall
from trimtab.episodes.hosts.main_thread import Deadline, TooLate
from trimtab.episodes.rewards.scoring import numbers_of

LAST_CALL_S = 2.0
"""A call that is under way gets this long to end before `close` is called beside it."""
WRONG_THREAD_ERRORS = (
    ("builtins.ValueError", "signal only works in main thread"),
    ("builtins.ValueError", "set_wakeup_fd only works in main thread"),
    ("builtins.ValueError", "doesn't support threaded environment"),
    ("sqlite3.ProgrammingError", "can only be used in that same thread"),
    ("greenlet.error", "switch to a different thread"),
)
"""The type and wording with which Python, Math-Verify, sqlite and browsers refuse the thread that calls them."""
WRONG_THREAD_REMEDY = (
    "Make it a plain `def`, and set `main_thread = True` on that tool or on the environment's factory."
)


class ToolResult(NamedTuple):
    text: str
    """What the model reads. The texts are TRL's."""
    failed: bool = False
    items: list[Any] | None = None
    """The result itself if it is a list, which TRL leaves a list in the messages that rewards get."""


class Instance:
    """An object is called from one thread, as browsers require, but see `lanes`. Async calls share one loop."""

    def __init__(self, shared_tools: dict[str, Function], lanes: Lanes, timeout_s: float) -> None:
        self.environment: Any = None
        self.tools = shared_tools
        self.takes_steps = False
        self._lanes = lanes
        self._timeout_s = timeout_s
        self._earned = 0.0
        self._thread = ThreadPoolExecutor(1)
        self._one_at_a_time = asyncio.Lock()
        self._only_main_thread = False
        self._last_call: tuple[SyncCall[Any], asyncio.Future[Any]] | None = None

    @property
    def gives_reward(self) -> bool:
        return self.takes_steps or hasattr(self.environment, "get_reward")

    async def make(self, factory: Function) -> None:
        def keep() -> Any:
            made = factory()
            self.environment = None if inspect.isawaitable(made) else made  # so that `close` finds a late one
            return made

        self._only_main_thread = insists_on_main_thread(factory)
        # No guess moves a factory off the thread that will call the object.
        self.environment = await self._call(keep, name_of(factory), Habits(sets_alarms=False))
        self.takes_steps = takes_steps(self.environment)
        if not self.takes_steps:
            self.tools = by_name([*self.tools.values(), *methods_as_tools(self.environment)])

    async def reset(self, row: dict[str, Any]) -> str | None:
        """Return the first observation, which goes at the end of the prompt's last message.

        In the kind with `step` it follows a blank line. Without a chat template, it is appended as it is.
        """
        if self.environment is None:
            return None
        reset = partial(self.environment.reset, row) if self.takes_steps else partial(self.environment.reset, **row)
        observation = await self._call(reset)
        if observation is not None and _text_of(observation) is None:
            raise BadEnvironment(f"reset returned {observation!r:.100}, but should return text or None")
        return _text_of(observation)

    async def use_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        try:
            if name not in self.tools:
                raise ValueError(f"Tool {name} not found.")
            result = await self._call(partial(self.tools[name], **arguments))
            text = _text_of(result)
            return ToolResult(str(result) if text is None else text, items=_plain_list(result))
        except BadCode:
            raise
        except Exception as error:
            return ToolResult(str({"error": str(error)}), failed=True)

    async def step(self, text: str) -> str | None:
        """Return the next observation, or None if the episode is over."""
        result = await self._call(partial(self.environment.step, text))
        if not _is_step_result(result):
            raise BadEnvironment(
                f"step returned {result!r:.200}, but should return the observation's text, a finite reward, and "
                "whether the episode is done"
            )
        observation, reward, done = result
        self._earned += float(reward)
        return None if done else str(observation)

    async def reward(self) -> float | None:
        """The environment's own reward for the episode, if it has one."""
        if self.takes_steps:
            return self._earned
        if not self.gives_reward:
            return None
        result = await self._call(self.environment.get_reward)
        if result is None:
            return None
        reward = numbers_of([result])
        if not reward:
            raise BadEnvironment(f"get_reward returned {result!r:.100}, but should return a finite number")
        return reward[0]

    async def run(self, agent: Function) -> Any:
        """A sync agent stays on its own thread whatever it does, as episodes would otherwise be played one by one."""
        return await self._call(agent, "the agent", Habits(sets_alarms=False))

    async def close(self) -> None:
        """An error here goes to the log, because the episode's fate is settled already."""
        if self._last_call:
            call, outcome = self._last_call
            await asyncio.wait([outcome], timeout=self._timeout_s if self.environment is None else LAST_CALL_S)
            if not outcome.done():
                call.give_up_turns()
                self._thread.shutdown(wait=False)
                self._thread = ThreadPoolExecutor(1)
        try:
            if close := closer_of(self.environment, self.takes_steps):
                await self._call(close)
        except Exception:
            traceback.print_exc()
        self._thread.shutdown(wait=False)

    async def _call(self, function: Function, name: str | None = None, habits: Habits | None = None) -> Any:
        name = name or name_of(function)
        insists = self._only_main_thread or insists_on_main_thread(function)
        try:
            if inspect.iscoroutinefunction(function):
                return await self._in_time(function(), name)
            result = await self._call_sync(function, name, habits or self._lanes.habits_of(function), insists)
            return await self._in_time(result, name) if inspect.isawaitable(result) else result
        except Exception as error:
            # The model is not at fault for such an error, so it must not read it, and learn to do without the tool.
            if _is_about_the_thread(error) and not (insists or isinstance(error, BadCode)):
                raise BadEnvironment(f"{name} needs the main thread. {WRONG_THREAD_REMEDY} {describe(error)}") from None
            raise

    async def _call_sync(self, function: Function, name: str, habits: Habits, insists: bool) -> Any:
        call = SyncCall(partial(_contained, function))
        deadline = Deadline(self._timeout_s, call.queued_s)
        async with self._one_at_a_time:
            try:
                if insists or habits.sets_alarms or self._lanes.only_main_thread:
                    async with self._lanes.queue_for_main:
                        return await self._on_main_thread(call, name, deadline)
                return await self._on_own_thread(call, name, deadline)
            finally:
                if call.set_an_alarm:
                    habits.sets_alarms = True

    async def _on_main_thread(self, call: SyncCall[Any], name: str, deadline: Deadline) -> Any:
        outcome = self._lanes.main_thread.submit(call.run, name, deadline)
        self._last_call = call, outcome
        try:
            return await asyncio.shield(outcome)
        except TooLate:
            raise BadEnvironment(self._too_long(name)) from None

    async def _on_own_thread(self, call: SyncCall[Any], name: str, deadline: Deadline) -> Any:
        try:
            outcome = asyncio.wrap_future(self._thread.submit(call.run))
        except RuntimeError as error:  # this is no error of the tool's, so the model mustn't be told of it
            raise BadEnvironment(f"{error}; lower environment.max_episodes") from None
        self._last_call = call, outcome
        if not await deadline.is_met_by(outcome):
            call.give_up_turns()
            raise Hung(self._too_long(name))
        return outcome.result()

    async def _in_time(self, work: Awaitable[Any], name: str) -> Any:
        try:
            async with asyncio.timeout(self._timeout_s) as limit:
                return await work
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(repr(error)) from error
        except TimeoutError:
            if limit.expired():
                raise Hung(self._too_long(name)) from None
            raise

    def _too_long(self, name: str) -> str:
        return f"{name} took longer than environment.timeout_s ({self._timeout_s:g} s)"


def _is_step_result(result: Any) -> bool:
    if not (isinstance(result, tuple | list) and len(result) == 3):
        return False
    observation, reward, done = result
    return bool(numbers_of([reward]) and done in (True, False) and (done or isinstance(observation, str)))


def _is_about_the_thread(error: BaseException) -> bool:
    """A library such as SQLAlchemy wraps the real error in one of its own, which quotes it."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
        chain.append(earlier)
    kinds = {f"{type(each).__module__}.{type(each).__name__}" for each in chain}
    return any(kind in kinds and wording in str(error) for kind, wording in WRONG_THREAD_ERRORS)


def _contained(function: Function) -> Any:
    caller = os.getpid()
    try:
        return function()
    except (SystemExit, KeyboardInterrupt, StopIteration) as error:  # asyncio can't pass these on
        raise RuntimeError(repr(error)) from error
    finally:
        if os.getpid() != caller:  # a child that the call forked must never serve another
            os._exit(1)


def _plain_list(result: Any) -> list[Any] | None:
    if not isinstance(result, list):
        return None
    try:
        return json.loads(json.dumps(result, default=str, skipkeys=True))
    except (ValueError, RecursionError):  # it contains itself
        return list(map(str, result))


def _text_of(content: Any) -> str | None:
    """The text of a string, or of a list of content blocks as TRL takes them. Anything else has none."""
    if isinstance(content, list) and content and all(isinstance(each, Mapping) for each in content):
        if any(each.get("type") == "image" for each in content):
            raise BadEnvironment("it returned an image, which Trimtab can't train on")
        if all(each.get("type") == "text" and isinstance(each.get("text"), str) for each in content):
            return "".join(each["text"] for each in content)
    return content if isinstance(content, str) else None
