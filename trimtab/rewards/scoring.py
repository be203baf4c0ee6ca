"""Calls the reward functions on one group, and turns their results into one finite score for each response."""

import asyncio
import contextlib
import inspect
import math
import os
from collections.abc import Awaitable, Mapping
from typing import Any

from trimtab.rewards.conventions import TRL, Request, Reward
from trimtab.rewards.loading import BadReward


class Declined(BadReward):
    """Every reward function returned None for some response, which in TRL means that it has no score."""


def score_group(rewards: list[Reward], request: Request, loop: asyncio.Runner) -> list[float]:
    """Returns each response's score, summed over the reward functions."""
    # Synchronous functions run in the main thread and outside the loop, so `asyncio.run` and `signal.alarm` work.
    results = [[_call(reward, call) for call in reward.calls(request)] for reward in rewards]
    if any(inspect.isawaitable(result) for some in results for result in some):
        try:
            results = loop.run(_together(results))
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
    scores = [_scores(reward, some, len(request.responses)) for reward, some in zip(rewards, results, strict=True)]
    return [_total(parts) for parts in zip(*scores, strict=True)]


def _call(reward: Reward, arguments: dict[str, Any]) -> Any:
    caller, result = os.getpid(), reward.function(**arguments)
    if os.getpid() != caller:
        raise BadReward("it returned, where it should have called os._exit")
    return result


async def _together(results: list[list[Any]]) -> list[list[Any]]:
    async def settled(result: Awaitable[Any] | Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async with asyncio.TaskGroup() as group:  # an error cancels the rest, so that none runs on into the next group
        tasks = [[group.create_task(settled(result)) for result in some] for some in results]
    return [[task.result() for task in some] for some in tasks]


def _scores(reward: Reward, results: list[Any], responses: int) -> list[float | None]:
    if reward.convention.batched:
        (batch,) = results
        try:
            results = [] if isinstance(batch, str | Mapping) else list(batch)
        except TypeError:
            results = []
        if len(results) != responses:
            raise BadReward(f"it returned {batch!r:.100}, but should return a list of {responses}, one per response")
    return [None if result is None and reward.convention is TRL else _number(result) for result in results]


def _number(result: Any) -> float:
    value = result.get("score") if isinstance(result, Mapping) else result
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):  # torch raises the last for a vector
        if value is not None and not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    raise BadReward(f"it returned {result!r:.100}, but a reward is a finite number, or a dict with one as 'score'")


def _total(parts: tuple[float | None, ...]) -> float:
    if not (given := [part for part in parts if part is not None]):
        raise Declined("it returned None for a response, so the group has no scores to compare")
    return _number(sum(given))
