"""The samplers of one leg: their orders, their reports, and what happens when one is lost or a new one can be had."""

import asyncio
from collections.abc import Callable

from ray.exceptions import RayTaskError

from trimtab.cluster.faults import TrainerLost, cause_of
from trimtab.cluster.sampler_client import Link
from trimtab.cluster.slot import Slot
from trimtab.cluster.trainer_client import TrainerGroup
from trimtab.cluster.weight_sync import WeightSync
from trimtab.live.evaluation import Evaluation
from trimtab.live.group_store import Groups, LiveGroup
from trimtab.live.run import Run
from trimtab.live.tasks import Tasks
from trimtab.scheduling.coordinator import Coordinator
from trimtab.worker.messages import Report, is_held_out

EVALUATION_SEAT_SHARE = 0.25
GROWTH_INTERVAL_S = 3.0
BLAME_DELAY_S = 1.0


class Sampling:
    """It watches the slots from the moment that it is made, which is before the trainer has formed."""

    coordinator: Coordinator
    now: Callable[[], float]

    def __init__(
        self,
        run: Run,
        tasks: Tasks,
        groups: Groups,
        trainers: TrainerGroup,
        sync: WeightSync,
        evaluation: Evaluation | None,
    ) -> None:
        self.links: dict[int, Link] = {}
        self.shrunk = False
        """A lost slot could not be replaced, so the leg has to end."""
        self._run, self._tasks, self._groups, self._trainers = run, tasks, groups, trainers
        self._sync, self._evaluation, self._started = sync, evaluation, False
        for number, slot in enumerate(run.slots.active):
            self._connect(number, slot)

    def start(self, coordinator: Coordinator, now: Callable[[], float]) -> None:
        self.coordinator, self.now, self._started = coordinator, now, True
        if self._run.checked.job.cluster.address:
            self._tasks.spawn("looking for new nodes", self._grow())

    def _connect(self, number: int, slot: Slot) -> None:
        self.links[number] = self._run.slots.link_to(slot)
        self._tasks.spawn(f"sampling on {slot.name}", self._serve(number))

    async def _serve(self, number: int) -> None:
        slot = self.links[number].slot
        error = await self.links[number].serve(lambda report: self._take(number, report))
        if isinstance(error, RayTaskError):  # it may only have lost its weights with the trainer, which ends the leg
            await asyncio.sleep(BLAME_DELAY_S)
        slot.retire()
        what = f"{slot.name} was lost: {cause_of(error)}"
        if number < self._trainers.holds or not self._started:
            raise TrainerLost(f"the trainer's {what}" if number < self._trainers.holds else what)
        faults = self._run.faults
        fault = faults.found(f"the sampler on {what}", charged=not faults.recovering)  # a node's slots go together
        if self._evaluation:
            self._evaluation.lost_with(number)
        self.coordinator.lost(number, self._groups.lost_with(number), self.now())
        if replacements := await self._run.slots.launch(1):
            self._run.slots.active[number] = replacements[0]
            self._admit(number)
            self.coordinator.released(number, {}, self.now())
            faults.settle(fault)
        else:
            self.shrunk = True

    async def _grow(self) -> None:
        """Wakes now and then, to see whether the cluster has room for more slots."""
        slots = self._run.slots
        while True:
            await asyncio.sleep(GROWTH_INTERVAL_S)
            if new := await slots.launch(await asyncio.to_thread(slots.room_to_grow)):
                slots.active += new
                for number in range(len(slots.active) - len(new), len(slots.active)):
                    self._admit(number)
                self._run.say(f"The cluster has grown to {len(slots.active)} slots.")
                self.coordinator.resized(len(slots.active), self.now())

    def _admit(self, number: int) -> None:
        self._connect(number, self._run.slots.active[number])
        self.links[number].order("set_concurrency", self.coordinator.scheduler.knobs.concurrency)

    def _take(self, slot: int, report: Report) -> None:
        if not self._started:
            return
        coordinator, now = self.coordinator, self.now()
        held_out = self._take_held_out(report)
        for rollout in report.finished:
            if group := self._groups.finish(rollout):
                self._tasks.spawn("scoring", self._score(group))
        coordinator.decoded(report.decode.values(), held_out)
        coordinator.sampled(slot, len(report.finished) - held_out + report.discarded, now)
        if report.broadcast_failed:
            self._sync.failed()
        if report.load_s is not None:
            coordinator.loaded(slot, report.load_s, now)
        if report.handed_over is not None:
            coordinator.released(slot, self._groups.hand_back(report.handed_over), now)
        if self._evaluation and slot in coordinator.scheduler.samplers:
            seats = max(1, int(EVALUATION_SEAT_SHARE * coordinator.scheduler.knobs.concurrency))
            if rollouts := self._evaluation.take(slot, seats):
                self.links[slot].order("generate", rollouts)

    def _take_held_out(self, report: Report) -> int:
        if not self._evaluation:
            return 0
        self._evaluation.hand_back(list(filter(is_held_out, report.handed_over or ())))
        for rollout in (finished := list(filter(is_held_out, report.finished))):
            self._evaluation.unseat(rollout.number)
            self._tasks.spawn("scoring the held-out set", self._evaluation.score(rollout))
        return len(finished)

    async def _score(self, group: LiveGroup) -> None:
        outcome = await self._run.scoring.score(group, self._groups)
        if group.id not in self._groups:  # it was restarted meanwhile
            return
        if outcome:
            self.coordinator.scored(group.id, outcome, self.now())
            return
        self._groups.remove(group.id)
        if self._run.scoring.gave_up:
            self.coordinator.stop(self.now())
        self.coordinator.failed(group.id, self.now())
