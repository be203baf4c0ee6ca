"""The driver's connection to one slot's sampler. It sends orders, polls for reports, and notices a dead worker."""

import asyncio
from collections.abc import Callable
from typing import TypeVarTuple

from trimtab.cluster.client_loops import take_all, until_lost
from trimtab.cluster.slot import Slot, WorkerHandle
from trimtab.cluster.worker.messages import Call, Report
from trimtab.cluster.worker.sampler_role import SamplerRole
from trimtab.cluster.worker.trainer_role import TrainerRole

Arguments = TypeVarTuple("Arguments")

SHORTEST_PAUSE_S = 0.01
SHORTEST_WAIT_S = 0.5
POLLS_PER_S = 500
"""The most polls a second, over all slots. A poll costs the driver far more than the rollouts that it brings."""


def pause_s(slots: int) -> float:
    """Return the pause between two polls of one slot."""
    return max(SHORTEST_PAUSE_S, slots / POLLS_PER_S)


def refill_s(slots: int) -> float:
    """Return how much longer a seat stays empty on a large cluster: one pause, and another when the driver is busy."""
    return 2 * (pause_s(slots) - SHORTEST_PAUSE_S)


class SamplerClient:
    def __init__(self, slot: Slot, number: int, attempt: int, hang_timeout_s: float, slots: int) -> None:
        """`number` is the slot's position among the run's slots, by which the scheduler knows it."""
        self.slot = slot
        self.number = number
        self._pause_s = pause_s(slots)
        self._wait_s = min(max(SHORTEST_WAIT_S, 10 * self._pause_s), hang_timeout_s / 2)
        self._attempt = attempt
        self._hang_timeout_s = hang_timeout_s
        self._orders: asyncio.Queue[Call] = asyncio.Queue()  # admission bounds its size
        self._offload_first = False

    def order(self, method: Callable[[SamplerRole, *Arguments], None], *arguments: *Arguments) -> None:
        """Queue a call of a `SamplerRole` method. The sampler carries out its orders in the order given."""
        self._orders.put_nowait(Call(method, arguments))

    def offload_trainer_first(self) -> None:
        """Have the slot's trainer ranks free their GPU memory before the next orders are sent."""
        self._offload_first = True

    async def serve(self, take_report: Callable[[Report], None]) -> Exception:
        """Send orders and pass on reports until the slot fails, and return its error."""
        polls = [self._poll(worker, take_report) for worker in self.slot.workers]
        return await until_lost(self._send(), *polls)

    async def _send(self) -> None:
        """Send the queued orders, one Ray call at a time, because Ray may reorder calls to a threaded actor."""
        while True:
            orders = await take_all(self._orders)
            if self._offload_first:
                self._offload_first = False
                offload = Call(TrainerRole.offload)
                await asyncio.gather(*(rank.call_trainer.remote(self._attempt, offload) for rank in self.slot.ranks))
            await self.slot.sampler.order_sampler.remote(self._attempt, orders)

    async def _poll(self, worker: WorkerHandle, take_report: Callable[[Report], None]) -> None:
        """Ask one worker for news again and again. The pause lets a fast engine gather more for each report."""
        while True:
            async with asyncio.timeout(self._hang_timeout_s):
                report = await worker.poll.remote(self._attempt, self._wait_s)
            if worker is self.slot.sampler:
                take_report(report)
            await asyncio.sleep(self._pause_s)
