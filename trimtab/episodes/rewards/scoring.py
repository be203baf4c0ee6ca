"""Calls the reward functions on one group, and turns their results into one finite score for each response."""

import asyncio
import contextlib
import inspect
import math
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple, TypedDict

from trimtab.episodes.rewards.conventions import TRL, Request, Reward
from trimtab.episodes.rewards.loading import BadReward

MOST_METRICS = 100
"""A group's further metrics are dropped, since a reward that names them after its input would flood the records."""


class Scores(NamedTuple):
    rewards: list[float]
    metrics: dict[str, float]
    """The group's mean of each reward before its weight, and of each further number that the rewards gave."""


class ScoreReply(TypedDict):
    """A group's `Scores` as they cross from a host, in JSON, with the time that they took."""

    rewards: list[float]
    metrics: dict[str, float]
    work_s: float


class Declined(BadReward):
    """Every reward function returned None for some response, which in TRL means that it has no score."""


def score_group(rewards: list[Reward], request: Request, run: Callable[[Coroutine[Any, Any, Any]], Any]) -> Scores:
    """Each response's score is the weighted sum over the reward functions. `run` runs a coroutine to its end."""
    # Synchronous functions run in the main thread and outside the loop, so `asyncio.run` and `signal.alarm` work.
    results = [[_call(reward, call) for call in reward.calls(request)] for reward in rewards]
    if any(inspect.isawaitable(result) for some in results for result in some):
        try:
            results = run(_together(results))
        except BaseExceptionGroup as errors:
            raise errors.exceptions[0] from None
    results = [_each(reward, some, len(request.responses)) for reward, some in zip(rewards, results, strict=True)]
    scores = [[_score(reward, result) for result in some] for reward, some in zip(rewards, results, strict=True)]
    totals = [_total(rewards, parts) for parts in zip(*scores, strict=True)]
    return Scores(totals, _metrics(rewards, scores, results, request.logged))


def numbers_of(values: Any) -> list[float] | None:
    """Returns the values as floats, if they are a sequence of finite numbers."""
    with contextlib.suppress(TypeError):
        found = [_finite(value) for value in values]
        if None not in found and not isinstance(values, Mapping):
            return [value for value in found if value is not None]
    return None


def _metrics(
    rewards: list[Reward], scores: list[list[float | None]], results: list[list[Any]], logged: Iterable[tuple[str, Any]]
) -> dict[str, float]:
    values: dict[str, list[Any]] = {reward.name: list(some) for reward, some in zip(rewards, scores, strict=True)}
    names = set(values)
    for reward, some in zip(rewards, results, strict=True):
        for key, value in (item for result in some if isinstance(result, Mapping) for item in result.items()):
            if key != "score":
                name = f"{reward.name}/{key}" if len(rewards) > 1 or key in names else str(key)
                values.setdefault(name, []).append(value)
    for name, value in logged:
        values.setdefault(f"logged/{name}" if name in names else str(name), []).append(value)
    numbers = {name: [each for each in map(_finite, some) if each is not None] for name, some in values.items()}
    return dict([(name, fmean(some)) for name, some in numbers.items() if some][:MOST_METRICS])


def _call(reward: Reward, arguments: dict[str, Any]) -> Any:
    caller = os.getpid()
    result = reward.function(**arguments)
    if os.getpid() != caller:
        raise BadReward("it returned, where it should have called os._exit")
    return result


async def _together(results: list[list[Any]]) -> list[list[Any]]:
    async def settled(result: Awaitable[Any] | Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async with asyncio.TaskGroup() as group:  # an error cancels the rest, so that none runs on into the next group
        tasks = [[group.create_task(settled(result)) for result in some] for some in results]
    return [[task.result() for task in some] for some in tasks]


def _each(reward: Reward, results: list[Any], responses: int) -> list[Any]:
    """Returns what the reward gave for each response."""
    if reward.convention.batched:
        (batch,) = results
        try:
            results = [] if isinstance(batch, str | Mapping) else list(batch)
        except TypeError:
            results = []
        if len(results) != responses:
            raise BadReward(f"it returned {batch!r:.100}, but should return a list of {responses}, one per response")
    return results


def _score(reward: Reward, result: Any) -> float | None:
    return None if result is None and reward.convention is TRL else _number(result)


def _finite(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):  # torch raises the last for a vector
        if value is not None and not isinstance(value, str | bytes) and math.isfinite(value):
            return float(value)
    return None


def _number(result: Any) -> float:
    value = _finite(result.get("score") if isinstance(result, Mapping) else result)
    if value is None:
        raise BadReward(f"it returned {result!r:.100}, but a reward is a finite number, or a dict with one as 'score'")
    return value


def _total(rewards: list[Reward], parts: tuple[float | None, ...]) -> float:
    given = [each.weight * part for each, part in zip(rewards, parts, strict=True) if part is not None]
    if not given:
        raise Declined("it returned None for a response, so the group has no scores to compare")
    return _number(sum(given))
