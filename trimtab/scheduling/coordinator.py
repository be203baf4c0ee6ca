"""The run's state machine. Each public method reports an event with its time, and may give orders to the executor."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Protocol

from controller.knobs import Knobs, Limits
from controller.observation import DecodeReading, Observation, TrainerReading
from controller.policy import Policy
from trimtab.scheduling.executor import Executor
from trimtab.scheduling.ledger import Outcome
from trimtab.scheduling.meter import Meter, read_batch
from trimtab.scheduling.roles import Roles
from trimtab.scheduling.samplers import Samplers
from trimtab.scheduling.scheduler import Scheduler
from trimtab.scheduling.slot_clock import SlotClock, SlotState

LONG_STEP_S = 60.0
"""Samplers leave within seconds for a role move. The trainer waits for them, rather than begin a step this long."""


class Steering(Protocol):
    policy: Policy

    @property
    def learning_rate_scale(self) -> float: ...

    @property
    def min_lend_groups(self) -> float:
        """Lending the trainer's slots to sampling pays off when the next batch lacks more groups than this."""

    @property
    def episodes(self) -> int | None:
        """With an environment, how many episodes may be in flight."""

    @property
    def new_slots(self) -> int | None:
        """How many slots the run should have, if the last decision changed that."""

    def after_step(self, observation: Observation) -> Knobs | None:
        """Return the knobs to go on with, or None to end the run."""


class Coordinator:
    def __init__(
        self, scheduler: Scheduler, limits: Limits, executor: Executor, steering: Steering, refill_s: float = 0.0
    ) -> None:
        """`refill_s` is the delay between the end of a rollout and the arrival of its replacement at the sampler."""
        self.scheduler = scheduler
        self.limits = limits
        self.roles = Roles(limits.slots, scheduler.knobs.trainers)
        self._executor = executor
        self._steering = steering
        self._refill_s = refill_s
        self._clock = SlotClock()
        self._samplers = Samplers(self.roles, scheduler, executor, self._clock)
        self._meter = Meter(0.0)
        self._resizing_since: float | None = None
        self.stopping = self._weights_held = False
        self._trainer_paused = False
        self._train_s = 0.0
        self.spare_slots = 0
        """The slots that the run has given back, and may take again. The executor keeps this up to date."""
        self._wanted_slots: int | None = None

    @property
    def finished(self) -> bool:
        """Whether the run is over, and the trainers are free to save the model."""
        return self.stopping and not self.trainers_busy and self.roles.free(self.roles.trainers)

    @property
    def trainers_busy(self) -> bool:
        return bool(self.scheduler.training) or self._trainer_paused or self._resizing_since is not None

    def start(self, now: float = 0.0) -> None:
        """Give the first orders. The trainer must have started, and published the scheduler's version."""
        self._meter = Meter(now, moved=now > 0)  # after a restart, as after a move, everything is cold
        self._follow_steering()
        self._executor.set_concurrency(self.scheduler.knobs.concurrency)
        self._trainers_enter("starved", now)
        self._samplers.reconcile(range(self.roles.slots), now)
        self._advance(now)

    def stop(self, now: float) -> None:
        """Start nothing more. A step or a resize that is under way still finishes."""
        self.stopping = True
        self._lend(False, now)

    def sampled(self, slot: int, freed_seats: int, now: float, kv_tokens: int | None = None) -> None:
        """`kv_tokens` is what the engine's running rollouts now hold."""
        self._meter.finished_rollouts += freed_seats
        if kv_tokens is not None and self.limits.kv_capacity_tokens:
            self.scheduler.cache_filled(slot, kv_tokens / self.limits.kv_capacity_tokens)
        self._samplers.seats_freed(slot, freed_seats, now)
        self._dispatch(now)

    def turns_ready(self, group_id: int, count: int, now: float) -> None:
        """So many of a group's episodes have their observations, and want a seat for their next turn."""
        if not self.stopping and not self._samplers.turns_ready(group_id, count, now):
            self._advance(now)

    def decoded(self, readings: Iterable[DecodeReading], other_rollouts: int = 0) -> None:
        """Take an engine's timings. `other_rollouts` counts finished held-out rollouts, whose tokens are in them."""
        self._meter.add_decode(readings)
        self._meter.finished_rollouts += other_rollouts

    def scored(self, group_id: int, outcome: Outcome, now: float) -> None:
        self.scheduler.scored(group_id, outcome, now)
        if self.scheduler.episodes or not self.scheduler.training:
            self._advance(now)

    def failed(self, group_id: int, now: float) -> None:
        self.scheduler.failed(group_id)
        self._advance(now)

    def loaded(self, slot: int, seconds: float, now: float) -> None:
        if self.roles.engines[slot] == "awake":
            self._meter.loads_s.append(seconds)
        self._samplers.loaded(slot, seconds, now)
        self._advance(now)

    def released(self, slot: int, unfinished: Mapping[int, int], now: float) -> None:
        """`unfinished` gives, for each group handed back, how many of its rollouts are left."""
        for group_id, rollouts in unfinished.items():
            self.scheduler.hand_back(group_id, rollouts)
        self._samplers.released(slot, now)
        self._advance(now)

    def lost(self, slot: int, unfinished: Mapping[int, int], now: float, failed: Iterable[int] = ()) -> None:
        """A sampler has died. Its `unfinished` groups go to the others, and its `failed` ones are given up. Report its
        replacement by calling `released`."""
        for group_id in failed:
            self.scheduler.failed(group_id)
        for group_id, rollouts in unfinished.items():
            self.scheduler.hand_back(group_id, rollouts)
        self._meter.moved = True
        self._samplers.lost(slot, now)
        self._advance(now)

    def cluster_resized(self, slots: int, now: float) -> None:
        """The cluster now has this many slots. Those that it lost are the highest-numbered."""
        before = self.roles.slots
        self.roles.slots = slots
        self.limits = replace(self.limits, slots=slots)
        self._meter.moved = True
        if self.roles.next_trainers and self._resizing_since is None:
            self.roles.next_trainers = min(self.roles.next_trainers, slots)
        self._apply(self.scheduler.knobs, now)
        self._samplers.reconcile(range(max(before, slots)), now)
        self._advance(now)

    def trainer_resized(self, now: float) -> None:
        assert self._resizing_since is not None
        before = self.roles.trainers
        if before <= self.roles.slots:  # else it was a recovery from lost trainers, which says nothing of a move's cost
            self._meter.move_s = now - self._resizing_since
        self._resizing_since = None
        self.roles.trainer_resized()
        self._trainers_enter("starved", now)
        self._samplers.reconcile(range(self.roles.trainers, before), now)
        self._advance(now)

    def stepped(self, reading: TrainerReading, now: float, pause_trainer: bool = False) -> None:
        """A step has ended, so ask the controller and apply its knobs. With `pause_trainer`, the trainer gets no new
        order until `resume_trainer`, which leaves it free to broadcast its weights or write a checkpoint."""
        for slot in range(self.roles.trainers):
            self._clock.rebook(slot, "syncing", reading.publish_s, now)
        self._trainer_paused = pause_trainer
        self._train_s = reading.train_s
        self._trainers_enter("training" if pause_trainer else "starved", now)
        observation = self._observe(reading, now)
        self._queue_for_refills(observation)
        # A colocated trainer can take batches no faster than it can also sample them.
        self.scheduler.finish_step(
            observation.interval_s if self.roles.colocated else reading.train_s + reading.publish_s
        )
        knobs = self._steering.after_step(observation)
        if knobs is None or self.stopping:
            self.stop(now)
            return
        self._follow_steering()
        self._apply(knobs, now)
        self._resize_cluster()
        self._samplers.refresh_all()
        self._advance(now)

    def resume_trainer(self, now: float) -> None:
        self._trainer_paused = False
        self._trainers_enter("starved", now)
        self._advance(now)

    @property
    def weights_held(self) -> bool:
        return self._weights_held

    @property
    def samplers_loaded(self) -> bool:
        return self._samplers.all_loaded

    def hold_weights(self) -> None:
        """Take no step until `free_weights`, so that an evaluation sees one version. Call it between two steps."""
        self._weights_held = True

    def free_weights(self, now: float | None) -> None:
        """`now` is None if the run isn't going, and no order may be given."""
        if self._weights_held:
            self._weights_held = False
            self._meter.moved = True  # this step's timings say nothing of the knobs
            if now is not None:
                self._advance(now)

    def waiting_for(self) -> str:
        """Say in words what the next step is waiting for."""
        if self._resizing_since is not None:
            return "the trainer to resize"
        if self._trainer_paused:
            return "the trainer to send its weights or write a checkpoint"
        if self._weights_held:
            return "an evaluation to end"
        if self.scheduler.training:
            return "the trainer to finish its step"
        return self._samplers.waiting_for() or ("the environments or rewards" if self.scheduler.episodes else "rewards")

    def _follow_steering(self) -> None:
        self.scheduler.batching = self._steering.policy.batching
        if most := self.limits.max_episodes:
            self.scheduler.episodes = min(self._steering.episodes or most, most)

    def _queue_for_refills(self, observation: Observation) -> None:
        """Queue as many rollouts at each sampler as it finishes in `refill_s`, so that its seats don't stand empty."""
        sampler_s = len(self.scheduler.samplers) * observation.interval_s
        if self._refill_s and sampler_s:
            self.scheduler.queue_ahead(round(self._refill_s * observation.samplers.finished_rollouts / sampler_s))

    def _apply(self, knobs: Knobs, now: float) -> None:
        knobs = self.limits.made_workable(knobs)
        if knobs.concurrency != self.scheduler.knobs.concurrency:
            self._executor.set_concurrency(knobs.concurrency)
        self.scheduler.set_knobs(knobs)
        # One move at a time: a split asked for meanwhile starts after a later step.
        if knobs.trainers != self.roles.trainers and not self.roles.moving:
            self.roles.next_trainers = knobs.trainers
            self._meter.moved = True
            self._samplers.reconcile(range(self.roles.trainers, knobs.trainers), now)

    def _resize_cluster(self) -> None:
        """The highest-numbered slots go, so any role move that makes the trainer smaller must end first."""
        self._wanted_slots = self._steering.new_slots or self._wanted_slots
        if self._wanted_slots and not self.roles.moving:
            slots = max(self._wanted_slots, self.roles.trainers)
            self._wanted_slots = None
            self._executor.use_slots(slots)

    def _advance(self, now: float) -> None:
        """Give every order that has become possible."""
        if not (self.stopping or self.trainers_busy):
            self._use_trainers(now)
        self._dispatch(now)

    def _dispatch(self, now: float) -> None:
        if self.scheduler.in_lockstep:
            if not (self.stopping or self._weights_held):  # an evaluation has the engines to itself
                self._samplers.deal(now)
        elif not self.stopping:
            self._samplers.dispatch(now)
        if self.scheduler.episodes:
            self._meter.episode_limit.set(self.scheduler.short_of_episodes, now)
            self._meter.peak_episodes = max(self._meter.peak_episodes, self.scheduler.episodes_in_flight)

    def _use_trainers(self, now: float) -> None:
        roles = self.roles
        scheduler = self.scheduler
        self._meter.deadline_wait.set(scheduler.waits_for_deadline, now)
        if roles.next_trainers is None and (self._weights_held or not scheduler.can_step):
            if not roles.lent and self._worth_lending(now):
                self._lend(True, now)
            return
        self._lend(False, now)
        if roles.next_trainers is not None and roles.free(max(roles.trainers, roles.next_trainers)):
            self._resizing_since = now
            self._trainers_enter("switching", now)
            self._executor.resize_trainer(roles.next_trainers)
        elif self._weights_held or (roles.next_trainers is not None and self._train_s > LONG_STEP_S):
            return
        elif roles.free(roles.trainers) and (tickets := scheduler.take_batch()):
            self._trainers_enter("training", now)
            if restarted := scheduler.restart_the_rest():
                self._executor.discard(restarted)
            self._executor.train(tickets, scheduler.version, self._steering.learning_rate_scale)

    def _worth_lending(self, now: float) -> bool:
        if self.roles.colocated:
            return True
        if not self.scheduler.knobs.lending:
            return False
        self._dispatch(now)  # the dedicated samplers come first
        return self.scheduler.groups_short_of_seats > self._steering.min_lend_groups

    def _lend(self, lent: bool, now: float) -> None:
        if lent != self.roles.lent:
            self.roles.lent = lent
            self._meter.lent |= lent
            self._samplers.reconcile(range(self.roles.trainers), now)

    def _trainers_enter(self, state: SlotState, now: float) -> None:
        for slot in range(min(self.roles.trainers, self.roles.slots)):
            self._clock.enter(slot, state, now)

    def _observe(self, reading: TrainerReading, now: float) -> Observation:
        moving = self.roles.moving
        meter = self._meter
        self._meter = Meter(now, moved=moving)
        meter.episode_limit.set(False, now)
        return Observation(
            step=self.scheduler.version + 1,
            time_s=now,
            interval_s=now - meter.started_s,
            knobs=self.scheduler.knobs,
            limits=self.limits,
            trainer=reading,
            batch=read_batch(self.scheduler.training, self.scheduler.version),
            samplers=meter.samplers(),
            slot_s=self._clock.collect(now),
            trainer_ranks=self.roles.trainers,
            deadline_wait_s=meter.deadline_wait.seconds,
            lent=meter.lent,
            move_pending=moving or bool(self._wanted_slots) or self.scheduler.knobs.trainers != self.roles.trainers,
            spare_slots=self.spare_slots,
            moved=meter.moved,
            move_s=meter.move_s,
            episodes=self.scheduler.episodes,
            peak_episodes=meter.peak_episodes,
            episode_limit_s=meter.episode_limit.seconds,
            tally={
                "role_moves": self.roles.moves,
                "ledger": self.scheduler.ledger.counts(len(self.scheduler.training)),
            },
        )
