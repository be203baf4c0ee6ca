"""Starts and replaces the run's slots. Healthy slots outlast an attempt, so a recovery restarts only failed ones."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable

import ray
from ray.exceptions import RayError, RayTaskError

from trimtab.cluster.faults import Faults, cause_of
from trimtab.cluster.sampler_client import SamplerClient
from trimtab.cluster.slot import Slot
from trimtab.cluster.worker.messages import Setup
from trimtab.errors import InputError, RunError
from trimtab.preflight.checks import CheckedJob
from trimtab.preflight.machines import slots_in, slots_in_cluster

RESERVE_S = 15.0
"""The run goes on without a slot that the cluster can't supply in this time."""


def by_node(slots: list[Slot]) -> list[Slot]:
    """Put each node's slots side by side. Ray deals them out in turn, and the trainer takes the first ones."""
    nodes = defaultdict(list)
    for slot in slots:
        nodes[slot.node].append(slot)
    return [slot for own in sorted(nodes.values(), key=len, reverse=True) for slot in own]


class SlotPool:
    def __init__(
        self, checked: CheckedJob, setup: Setup, faults: Faults, serial: int, say: Callable[[str], None]
    ) -> None:
        self.active: list[Slot] = []
        self.attempt = 0
        self.serial = serial
        """How many slots the run has started, over all its resumes."""
        self.most: int | None = None
        """The most slots to have, while the controller wants fewer than the job allows."""
        self.spare = 0
        """How many slots have been given back and not taken again."""
        self._checked = checked
        self._cluster = checked.job.cluster
        self._setup = setup
        self._faults = faults
        self._say = say
        self._starting: set[Slot] = set()
        self._cant_start: str | None = None

    async def take_over(self, earlier: "SlotPool") -> None:
        """Take the running slots of an earlier run of the same job, which may have had another seed."""
        self.active = earlier.active
        self.attempt = earlier.attempt
        self.serial = earlier.serial
        await self.reset()
        await asyncio.gather(*(slot.reseed(self._checked) for slot in self.active))

    async def reset(self) -> None:
        """Begin a new attempt: abandon whatever the slots were doing, and drop those that don't answer."""
        self.attempt += 1
        for slot in self._starting:
            slot.retire()
        self._starting.clear()
        await asyncio.gather(*map(self._reset, self.active))
        self.active = [slot for slot in self.active if not slot.retired]

    async def fill(self) -> None:
        """Reset the healthy slots for a new attempt, and start as many more as the cluster has room for."""
        had = len(self.active) + self.spare
        await self.reset()
        needed = self._cluster.min_trainers if self._cluster.address else self.most or self._checked.limits.slots
        deadline = time.monotonic() + self._cluster.timeout_s
        told = False
        while True:
            self.active += await self.launch(max(self._missing(), needed - len(self.active)))
            if len(self.active) >= needed:
                self.active = by_node(self.active)
                missing = max(0, had - len(self.active))
                self.spare = missing if self.most else min(self.spare, missing)
                return
            if self._cant_start:
                raise RunError(f"{self._cant_start}; see logs/ in the run folder")
            if time.monotonic() > deadline:
                raise RunError(f"the run needs {needed} slots, but had only {len(self.active)} for cluster.timeout_s")
            if not told and self._cluster.address:
                self._say(f"Waiting for the cluster: the trainer needs {needed} slots, and has {len(self.active)}.")
            told = True

    async def launch(self, count: int) -> list[Slot]:
        """Start `count` new slots, and return those that the cluster could supply."""
        started = [slot for slot in await asyncio.gather(*(self._launch() for _ in range(count))) if slot]
        self._starting -= set(started)  # only now, so that `reset` finds them all if the attempt ends first
        return started

    async def grow(self) -> range:
        """Add the slots that new nodes have room for, and return their numbers."""
        new = await self.launch(await asyncio.to_thread(self._room_to_grow))
        self.active += new
        self.spare = max(0, self.spare - len(new))
        if new:
            self._say(f"The cluster has grown to {len(self.active)} slots.")
        return range(len(self.active) - len(new), len(self.active))

    def limit_to(self, slots: int) -> None:
        """A limit that covers all the spare slots is lifted, so that a joined cluster can still grow."""
        self.most = slots if slots < len(self.active) + self.spare else None

    def give_back(self, kept: int) -> None:
        leaving = self.active[kept:]
        self.active = self.active[:kept]
        for slot in leaving:
            slot.retire()
        self.spare += len(leaving)
        self._say(f"The run has given slots back to Ray, and keeps {kept} of {kept + self.spare}.")

    def shrink(self, dead: int) -> None:
        """Drop a dead slot. The last slot takes its number."""
        self.active[dead] = self.active[-1]
        self.active.pop()
        self._say(f"The cluster has shrunk to {len(self.active)} slots.")

    def client(self, number: int) -> SamplerClient:
        """Connect to a slot's sampler, for the current attempt."""
        return SamplerClient(self.active[number], number, self.attempt, self._cluster.hang_timeout_s, len(self.active))

    def _room_to_grow(self) -> int:
        free = slots_in(ray.available_resources(), self._checked.machine.on_cuda, self._cluster.gpus_per_slot)
        return min(self._missing(), free)

    def _missing(self) -> int:
        if self._cant_start:
            return 0
        present = slots_in_cluster(self._checked.machine.on_cuda, self._cluster.gpus_per_slot)
        return max(0, min(present, self.most or self._cluster.slots or present) - len(self.active))

    async def _reset(self, slot: Slot) -> None:
        try:
            async with asyncio.timeout(self._cluster.hang_timeout_s):
                if not slot.retired:
                    await slot.reset(self.attempt)
        except (RayError, TimeoutError):
            slot.retire()

    async def _launch(self) -> Slot | None:
        """Start one slot. If a worker dies as it starts, try again a few times."""
        for tries_left in reversed(range(self._cluster.max_recoveries + 1)):
            slot = Slot(self._checked, self.serial)
            self._starting.add(slot)
            self.serial += 1
            try:
                if await slot.reserve(RESERVE_S):
                    await asyncio.wait_for(slot.start(self._setup, self.attempt), self._cluster.timeout_s)
                    return slot
                trying_again = False
            except (RayError, TimeoutError) as error:
                trying_again = self._may_try_again(slot, error, tries_left)
            slot.retire()
            self._starting.discard(slot)
            if not trying_again:
                break
        return None

    def _may_try_again(self, slot: Slot, error: Exception, tries_left: int) -> bool:
        cause = error.cause if isinstance(error, RayTaskError) else None
        first = self.attempt == 1 and not self.active
        what = str(cause) if isinstance(cause, InputError) else f"{slot.name} failed to start: {cause_of(error)}"
        if first and isinstance(cause, InputError):
            raise InputError(what) from None
        if first and cause:  # nothing has worked yet, so it would only happen again
            raise RunError(f"{what}; see logs/ in the run folder") from error
        if tries_left and not isinstance(cause, InputError):
            self._faults.settle(self._faults.found(what, charged=False), recovered=False)
            return True
        self._say(f"warning: the run looks for no more slots: {what}")
        self._cant_start = what
        return False
