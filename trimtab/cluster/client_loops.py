"""The loops with which a sampler's client and a runner's both send their calls in batches and poll for answers."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ray.exceptions import RayError

Item = TypeVar("Item")


async def until_lost(*loops: Coroutine[Any, Any, None]) -> Exception:
    """Run endless loops until one finds that its actor has died or hangs. Cancel the others, and return that error."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        await asyncio.gather(*tasks)
    except (RayError, TimeoutError) as error:
        return error
    finally:
        for task in tasks:
            task.cancel()
    raise AssertionError("the loops never end")


async def take_all(queue: asyncio.Queue[Item]) -> list[Item]:
    """Wait for an item, and return it with all the others that are queued."""
    items = [await queue.get()]
    while not queue.empty():
        items.append(queue.get_nowait())
    return items
