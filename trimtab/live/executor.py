"""Connects the coordinator to the real workers. Its orders go out here, and the samplers' reports come back here."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ray.exceptions import RayTaskError

from trimtab.cluster.faults import Faults, TrainerLost, cause_of
from trimtab.cluster.sampler_client import SamplerClient
from trimtab.cluster.slot_pool import SlotPool
from trimtab.cluster.trainer_client import TrainerClient
from trimtab.cluster.weight_sync import WeightSync
from trimtab.cluster.worker.messages import Report
from trimtab.cluster.worker.sampler_role import SamplerRole
from trimtab.config.job import Job
from trimtab.config.user_code.errors import EpisodesLost, PromptTooLong, RewardError
from trimtab.episodes.hosts.supervisor import FREE_LOSSES
from trimtab.live.episodes import Episodes
from trimtab.live.evaluation import Evaluation, seats_for_waiting
from trimtab.live.group_store import GroupStore, StoredGroup
from trimtab.live.prompts.order import PromptOrder
from trimtab.live.resizing import Resizing
from trimtab.live.scoring import Scoring
from trimtab.live.tasks import Tasks
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Ticket

EVALUATION_SEAT_SHARE = 0.25
"""The share of the seats that an evaluation takes if training goes on beside it."""
FINISH_CHECK_S = 0.05
BLAME_DELAY_S = 1.0


class Step(NamedTuple):
    groups: list[StoredGroup]
    version: int
    learning_rate_scale: float
    growth: float = 1.0


class Resize(NamedTuple):
    trainers: int


@dataclass(kw_only=True)
class LiveExecutor:
    """Implements the scheduler's `Executor` on Ray. Orders for the trainer wait in a queue for the training loop."""

    job: Job
    slots: SlotPool
    trainer: TrainerClient
    weight_sync: WeightSync
    prompts: PromptOrder
    groups: GroupStore
    scoring: Scoring
    evaluation: Evaluation | None
    faults: Faults
    tasks: Tasks
    coordinator: Coordinator = field(init=False)
    finish_writing: Callable[[], Awaitable[None]] = field(init=False)
    """Waits for the checkpoint that is under way, if there is one."""

    def __post_init__(self) -> None:
        self.running = False
        self.rows_in_step: list[int] = []
        """The rows of the groups that have left the store for a step that hasn't ended."""
        self._losses: Counter[int] = Counter()  # how often each row was lost with a process that it shared
        self._samplers: dict[int, SamplerClient] = {}
        self._serving: dict[SamplerClient, asyncio.Task[None]] = {}
        self._trainer_orders: asyncio.Queue[Step | Resize] = asyncio.Queue(1)
        self._episodes = None
        if self.job.environment:
            self._episodes = Episodes(self.job, self.scoring.pool, self.prompts.dataset, self.groups, self._turn_ready)
        if self.evaluation:
            self.evaluation.sampler_at = self._evaluating_sampler
        for slot in range(len(self.slots.active)):  # connect now, to notice a slot that dies while the trainer forms
            self._connect(slot)

    def start(self, time_s: float) -> None:
        """Start the run's clock at `time_s`, and let the coordinator give its first orders."""
        self.running = True
        self._clock_origin = time.monotonic() - time_s
        self._resizing = Resizing(
            slots=self.slots,
            trainer=self.trainer,
            coordinator=self.coordinator,
            samplers=self._samplers,
            connect=self._connect,
            disconnect=self._disconnect,
            finish_writing=self.finish_writing,
            now=self.now,
        )
        self.tasks.spawn("looking for more slots", self._resizing.keep_growing(bool(self.job.cluster.address)))
        self.coordinator.start(time_s)

    def evaluate(self, step: int, time_s: float) -> None:
        """Begin an evaluation of the weights of this step. Unless it may overlap with training, they are held still."""
        if self.evaluation and self.evaluation.idle.is_set():
            if not self.job.eval.overlap:
                self.coordinator.hold_weights()
            self.evaluation.begin(step, time_s)
            self.set_concurrency(self.coordinator.scheduler.knobs.concurrency)

    def now(self) -> float:
        return time.monotonic() - self._clock_origin

    async def next_trainer_order(self) -> Step | Resize | None:
        """Wait until the coordinator has work for the trainer. Return None once it will give no more."""
        while not self.coordinator.finished:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(FINISH_CHECK_S):
                    return await self._trainer_orders.get()
        return None

    # The coordinator's orders. `Executor` says what each one means.

    def generate(self, slot: int, ticket: Ticket) -> None:
        if ticket.id not in self.groups:
            self.groups.add(ticket.id, *self._next_prompt())
        self._samplers[slot].order(SamplerRole.generate, self.groups.place(ticket.id, slot))

    def open(self, ticket: Ticket) -> None:
        group = self.groups.add_episodes(ticket.id, self._next_prompt()[0])
        group.playing = self.tasks.spawn("playing episodes", self._score(group))

    def set_concurrency(self, rollouts: int) -> None:
        for sampler in self._samplers.values():
            sampler.order(SamplerRole.set_concurrency, self._seats(rollouts))

    def load_weights(self, slot: int, version: int) -> None:
        if self.job.cluster.device == "cuda" and self.job.train.offload and slot < self.coordinator.roles.trainers:
            self._samplers[slot].offload_trainer_first()
        self.weight_sync.load(self._samplers[slot], version)

    def update_weights(self, slots: list[int], version: int) -> None:
        self.weight_sync.update([self._samplers[slot] for slot in slots], version)

    def release(self, slot: int) -> None:
        self.weight_sync.release(self._samplers[slot])

    def train(self, tickets: list[Ticket], version: int, learning_rate_scale: float) -> None:
        groups = [self.groups.remove(ticket.id) for ticket in tickets]
        self.rows_in_step = [group.row for group in groups]
        growth = self.coordinator.scheduler.batch_growth
        self._trainer_orders.put_nowait(Step(groups, version, learning_rate_scale, growth))

    def resize_trainer(self, trainers: int) -> None:
        self.trainer.slots_in_use = max(self.trainer.slots_in_use, trainers)
        self._trainer_orders.put_nowait(Resize(trainers))

    def use_slots(self, slots: int) -> None:
        self.slots.limit_to(slots)
        self.tasks.spawn("giving slots back", self._resizing.give_back())

    def discard(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self.prompts.again(self.groups.remove(ticket.id).row)
        for slot in self.coordinator.scheduler.samplers:
            self._samplers[slot].order(SamplerRole.discard)

    def _next_prompt(self) -> tuple[int, list[int]]:
        taken = self.prompts.take()
        if self.job.data.skip_equal_prompts:
            self.coordinator.scheduler.ledger.passed_over = self.prompts.passed_over
        return taken

    # What the samplers and the runners report.

    def _turn_ready(self, group: StoredGroup) -> None:
        self.coordinator.turns_ready(group.id, 1, self.now())

    def _evaluating_sampler(self, slot: int) -> SamplerClient | None:
        """Return the slot's sampler, if it is up and has the weights that are being evaluated."""
        load = self.coordinator.scheduler.samplers.get(slot)
        return self._samplers[slot] if self.evaluation and load and load.version >= self.evaluation.step else None

    def _take_report(self, slot: int, report: Report) -> None:
        if not self.running:
            return
        coordinator = self.coordinator
        now = self.now()
        held_out = self.evaluation.take_report(slot, report) if self.evaluation else 0
        for group in self.groups.finish(report.finished):
            self.tasks.spawn("scoring", self._score(group))
        coordinator.decoded(report.decode.values(), held_out)
        coordinator.sampled(slot, len(report.finished) - held_out + report.discarded, now, report.kv_tokens)
        if report.broadcast_failed:
            self.weight_sync.failed()
        if report.load_s is not None:
            coordinator.loaded(slot, report.load_s, now)
        if report.handed_over is not None:
            coordinator.released(slot, self.groups.hand_back(report.handed_over), now)
        if self.evaluation:
            self._feed_evaluation(self.evaluation, slot)

    def _feed_evaluation(self, evaluation: Evaluation, slot: int) -> None:
        scheduler = self.coordinator.scheduler
        if scheduler.in_lockstep:
            if self.coordinator.samplers_loaded:
                evaluation.deal([self._samplers[each] for each in sorted(scheduler.samplers)])
        elif sampler := self._evaluating_sampler(slot):
            share = EVALUATION_SEAT_SHARE if self.job.eval.overlap else 1
            evaluation.fill_seats(sampler, max(1, int(share * self._seats(scheduler.knobs.concurrency))))

    def _seats(self, concurrency: int) -> int:
        trainer_waits = self.evaluation and not self.evaluation.idle.is_set() and not self.job.eval.overlap
        return seats_for_waiting(self.job, concurrency) if trainer_waits else concurrency

    async def _score(self, group: StoredGroup) -> None:
        """Score a complete group, or play its episodes and score them. Tell the coordinator, unless it is discarded."""
        try:
            async with self._episodes.played(group) if self._episodes else contextlib.nullcontext():
                outcome = await self.scoring.score(group)
        except RewardError as error:
            if group.id in self.groups:
                self._reward_failed(self.groups.remove(group.id), error)
            return
        self.prompts.scored(group.row)
        self._losses.pop(group.row, None)
        if group.id in self.groups:
            self.coordinator.scored(group.id, outcome, self.now())

    def _reward_failed(self, group: StoredGroup, error: RewardError) -> None:
        lost = isinstance(error, EpisodesLost)
        if lost:
            self._losses[group.row] += 1
        if isinstance(error, PromptTooLong):
            self.prompts.leave_out_as_too_long(group.row)
        elif lost and self._losses[group.row] <= FREE_LOSSES:
            self.prompts.again(group.row)
            self.scoring.note_loss(error)
        elif self.prompts.failed(group.row) == 1:  # a prompt's retries don't count against the budget again
            self.scoring.count_failure(group.row, error)
        if self.scoring.gave_up:
            self.coordinator.stop(self.now())
        self.coordinator.failed(group.id, self.now())

    # The connection to each sampler, and its loss.

    def _connect(self, slot: int) -> None:
        sampler = self._samplers[slot] = self.slots.client(slot)
        self._serving[sampler] = self.tasks.spawn(f"sampling on {sampler.slot.name}", self._serve(sampler))
        if self.running:
            sampler.order(SamplerRole.set_concurrency, self._seats(self.coordinator.scheduler.knobs.concurrency))

    def _disconnect(self, slot: int) -> None:
        if serving := self._serving.pop(self._samplers.pop(slot), None):
            serving.cancel()

    async def _serve(self, sampler: SamplerClient) -> None:
        def take_report(report: Report) -> None:
            try:
                self._take_report(sampler.number, report)
            except Exception as error:  # keep serving, as a lent slot must be released before a checkpoint
                self.tasks.fail(error)

        error = await sampler.serve(take_report)
        if isinstance(error, RayTaskError):  # its weights may have died with the trainer, which then ends the attempt
            await asyncio.sleep(BLAME_DELAY_S)
        del self._serving[sampler]
        sampler.slot.retire()
        slot = sampler.number
        self.prompts.suspects.lost(group.row for group in self.groups.on(slot))
        if self.evaluation:
            self.evaluation.lost_with(slot)
        what = f"{sampler.slot.name} was lost: {cause_of(error)}"
        trains = slot < self.trainer.slots_in_use
        if trains or not self.running:
            raise TrainerLost(f"the trainer's {what}" if trains else what)
        await self._replace(slot, f"the sampler on {what}")

    async def _replace(self, slot: int, what: str) -> None:
        fault = self.faults.found(what, charged=not self.faults.recovering)  # a node's slots die together: charge one
        # Suspects start again, one at a time. Handed on together, they might only crash the next sampler.
        suspects = [self.groups.remove(each.id) for each in self.groups.on(slot) if each.row in self.prompts.suspects]
        for group in suspects:
            self.prompts.again(group.row)
        self.coordinator.lost(slot, self.groups.lost_with(slot), self.now(), [group.id for group in suspects])
        if replacements := await self.slots.launch(1):
            self.slots.active[slot] = replacements[0]
            self._connect(slot)
            self.coordinator.released(slot, {}, self.now())
        else:
            await self._resizing.shrink(slot)
        self.faults.settle(fault)
