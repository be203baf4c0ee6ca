"""The driver's line to one slot: orders out, reports back, and a watch on its health."""

import asyncio
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from trimtab.cluster.slot import Slot
from trimtab.worker.messages import Order, Report

SHORTEST_PAUSE_S, SHORTEST_WAIT_S = 0.01, 0.5
POLLS_PER_S = 500
"""At most, over all slots. Each costs the driver far more than the rollouts that it brings."""
MAKE_ROOM: Order = ("make_room", ())
"""An order for the slot's trainer ranks, which has to be carried out in turn with its engine's."""


def pause_s(slots: int) -> float:
    """Between two polls of one slot."""
    return max(SHORTEST_PAUSE_S, slots / POLLS_PER_S)


def refill_s(slots: int) -> float:
    """How much later a large cluster refills a seat: by one pause, and as long again when the driver is busy."""
    return 2 * (pause_s(slots) - SHORTEST_PAUSE_S)


class Link:
    def __init__(self, slot: Slot, leg: int, hang_timeout_s: float, slots: int) -> None:
        self.slot = slot
        self._pause_s = pause_s(slots)
        self._wait_s = min(max(SHORTEST_WAIT_S, 10 * self._pause_s), hang_timeout_s / 2)
        self._leg, self._hang_timeout_s = leg, hang_timeout_s
        self._orders: asyncio.Queue[Order] = asyncio.Queue()  # admission bounds it

    def order(self, method: str, *arguments: Any) -> None:
        self._orders.put_nowait((method, arguments))

    def order_later(self, method: str, arguments: list[Any]) -> None:
        """It takes its place in line now, and the caller may complete `arguments` until it next awaits."""
        self._orders.put_nowait((method, arguments))

    async def serve(self, take: Callable[[Report], None]) -> Exception:
        """Returns only when the slot has failed."""
        listeners = [self._listen(worker, take) for worker in self.slot.workers]
        loops = [asyncio.create_task(loop) for loop in (self._send(), *listeners)]
        try:
            await asyncio.gather(*loops)
        except (RayError, TimeoutError) as error:
            return error
        finally:
            for loop in loops:
                loop.cancel()
        raise AssertionError("the loops never end")

    async def _send(self) -> None:
        """Wakes for an order. One call at a time, since Ray may reorder calls to a threaded actor."""
        while True:
            orders = [await self._orders.get(), *(self._orders.get_nowait() for _ in range(self._orders.qsize()))]
            if MAKE_ROOM in orders:  # the engine is asleep, so the orders before this one can wait
                await asyncio.gather(*(rank.trainer.remote(self._leg, "offload") for rank in self.slot.ranks))
            await self.slot.sampler.order.remote(self._leg, [order for order in orders if order != MAKE_ROOM])

    async def _listen(self, worker: Any, take: Callable[[Report], None]) -> None:
        """Wakes when the worker has news, or has had none for a moment. The pause lets a fast engine's news gather."""
        while True:
            async with asyncio.timeout(self._hang_timeout_s):
                report = await worker.poll.remote(self._leg, self._wait_s)
            if worker is self.slot.sampler:
                take(report)
            await asyncio.sleep(self._pause_s)
