"""Changes how many slots a running attempt has: when one can't be replaced, when nodes join, and when the controller
gives slots back or takes them again."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trimtab.cluster.sampler_client import SamplerClient
from trimtab.cluster.slot_pool import SlotPool
from trimtab.cluster.trainer_client import TrainerClient
from trimtab.scheduling.coordinator import Coordinator

HANDOVER_CHECK_S = 0.05
GROWTH_CHECK_S = 3.0


@dataclass(kw_only=True)
class Resizing:
    """Makes one change at a time, and keeps the pool, the samplers and the coordinator in agreement."""

    slots: SlotPool
    trainer: TrainerClient
    coordinator: Coordinator
    samplers: dict[int, SamplerClient]
    connect: Callable[[int], None]
    disconnect: Callable[[int], None]
    finish_writing: Callable[[], Awaitable[None]]
    """Waits for the checkpoint that is under way, if there is one."""
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._gaps: set[int] = set()  # slots that died, and that the cluster couldn't replace
        self._changing = asyncio.Lock()
        self.coordinator.spare_slots = self.slots.spare

    async def shrink(self, gap: int) -> None:
        """Go on without a dead slot. Slot numbers can't have a gap, so the last slot gives up its own and fills it."""
        self._gaps.add(gap)
        async with self._changing:
            while self._gaps:
                last = len(self.slots.active) - 1
                self.coordinator.cluster_resized(last, self.now())
                await self._handed_over({last})
                filled = last if last in self._gaps else min(self._gaps)
                self._gaps.remove(filled)
                sampler = self.samplers.pop(last)
                self.slots.shrink(filled)
                if filled != last:
                    self.samplers[filled] = sampler
                    sampler.number = filled
                self.coordinator.released(filled, {}, self.now())

    async def give_back(self) -> None:
        """The slots beyond the pool's limit hand their rollouts over, and are then returned to Ray."""
        async with self._changing:
            had = len(self.slots.active)
            next_trainers = self.coordinator.roles.next_trainers
            kept = max(self.slots.most or had, self.trainer.slots_in_use, next_trainers or 0)
            if leaving := set(range(kept, had)):
                self.coordinator.cluster_resized(kept, self.now())
                await self.finish_writing()  # they may have been the trainer's when it began
                await self._handed_over(leaving)
                for slot in leaving:
                    self.disconnect(slot)
                for slot in leaving & self._gaps:
                    self._gaps.remove(slot)
                    self.coordinator.released(slot, {}, self.now())
                self.slots.give_back(kept)
            self.coordinator.spare_slots = self.slots.spare

    async def keep_growing(self, nodes_may_join: bool) -> None:
        while True:
            await asyncio.sleep(GROWTH_CHECK_S)
            if not (nodes_may_join or self.slots.spare) or self.coordinator.stopping:
                continue
            async with self._changing:
                if new_slots := await self.slots.grow():
                    for slot in new_slots:
                        self.connect(slot)
                    self.coordinator.spare_slots = self.slots.spare
                    self.coordinator.cluster_resized(len(self.slots.active), self.now())

    async def _handed_over(self, slots: set[int]) -> None:
        """Wait until each of the slots has handed its rollouts over, or has died and can't be replaced."""
        while slots & self.coordinator.roles.engines.keys() - self._gaps:
            await asyncio.sleep(HANDOVER_CHECK_S)
