"""Implements the scheduler's `Executor` on a simulated clock.

It follows every rollout, and models seats, the KV cache with preemption, prefill, pauses to load weights, handovers and
lost GPUs. It takes no timing from the performance model.
"""

import heapq
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from controller.observation import DecodeReading, EpisodeReading, TrainerReading
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Outcome, Ticket
from trimtab.simulation.engine import DecodeSums, SimulatedEngine
from trimtab.simulation.events import Events
from trimtab.simulation.learner import RECOVERY_S, Learner
from trimtab.simulation.rollouts import Group, Prompts, Rollout
from trimtab.simulation.scenario import Scenario

START_S = 60.0
"""The assumed time to start a slot that is taken again. Published cold starts of vLLM take 38 to 58 s."""


class SimulatedCluster:
    coordinator: Coordinator

    def __init__(self, scenario: Scenario, seed: int, events: Events, learner: Learner, free_moves: bool) -> None:
        self._profile = scenario.profile
        self._events = events
        self._learner = learner
        self._free_moves = free_moves
        self._prompts = Prompts(seed, scenario.group_size, scenario.max_tokens)
        self._costs = learner.conditions.costs
        self._readings = [DecodeSums() for _ in range(32)]
        self._engines: dict[int, SimulatedEngine] = {}
        self._awake: set[int] = set()
        self._arrives_at: dict[int, float] = {}
        self._groups: dict[int, Group] = {}
        self._parked: dict[int, list[Rollout]] = defaultdict(list)
        self._concurrency = 1
        self._scorers_free_at = [0.0] * (scenario.reward_workers or 0)  # a heap
        self._most_slots = sys.maxsize
        self._starting = False
        self._held = learner.conditions.slots
        self._held_since = 0.0
        self._held_s = 0.0  # the slot-seconds until `_held_since`

    def slot_seconds(self, until_s: float) -> float:
        """The time for which the run has held its slots, summed over them. Starting one counts."""
        return self._held_s + self._held * (until_s - self._held_since)

    @property
    def preemptions(self) -> int:
        return sum(engine.preemptions for engine in self._engines.values())

    def generate(self, slot: int, ticket: Ticket) -> None:
        if ticket.id in self._groups:
            self._engines[slot].submit(self._parked.pop(ticket.id))
            return
        group = self._groups[ticket.id] = self._prompts.take(ticket.id, self._learner.conditions.phase)
        self._engines[slot].submit([(group, group.prompt + length, length) for length in group.lengths])

    def open(self, ticket: Ticket) -> None:
        raise AssertionError("only an `EpisodeCluster` has environments")

    def set_concurrency(self, rollouts: int) -> None:
        self._concurrency = rollouts
        for engine in self._engines.values():
            engine.set_concurrency(rollouts)

    def load_weights(self, slot: int, version: int) -> None:
        if slot not in self._engines:
            self._engines[slot] = self._new_engine(partial(self._report, slot))
            self._engines[slot].set_concurrency(self._concurrency)
        seconds = self._costs.load_s
        transfer_s = self._profile.transfer_s
        if slot not in self._awake:
            self._awake.add(slot)
            waking_s = 0.0 if self._is_free_move(slot) else self._profile.wake_s + transfer_s + seconds
            self._load((slot, version, waking_s))
        elif transfer_s:
            self._engines[slot].hold()
            self._arrives_at[slot] = self._events.now + transfer_s
            self._events.at(self._arrives_at[slot], self._load, (slot, version, seconds))
        else:
            self._load((slot, version, seconds))

    def update_weights(self, slots: list[int], version: int) -> None:
        for slot in slots:
            self.load_weights(slot, version)

    def release(self, slot: int) -> None:
        engine = self._engines[slot]
        lost = slot >= max(self.coordinator.roles.slots, self._learner.conditions.slots)
        free = self._is_free_move(slot) and not lost
        self._awake.remove(slot)
        handed_over: dict[int, list[Rollout]] = defaultdict(list)
        for group, tokens, left in engine.hand_over():
            group.prefilled_on = None
            if lost:
                left = group.lengths[0] if group.episode else tokens - group.prompt
            handed_over[group.id].append((group, tokens, left))
            group.moved_for_free = free
        seconds = 0.0 if free or lost else self._profile.sleep_s

        def sleep(_: object = None) -> None:
            self._events.at(engine.pause(seconds), self._released, (slot, handed_over))

        if slot in self._arrives_at:  # orders are carried out in turn, so a load under way comes first
            self._events.at(self._arrives_at[slot], sleep)
        else:
            sleep()

    def train(self, tickets: list[Ticket], version: int, learning_rate_scale: float) -> None:
        outcomes = [ticket.outcome for ticket in tickets if ticket.outcome]
        for ticket in tickets:
            del self._groups[ticket.id]
        trainers = self.coordinator.roles.trainers
        growth = self.coordinator.scheduler.batch_growth
        reading = self._learner.step(outcomes, version, trainers, learning_rate_scale, growth)
        for ticket, outcome in zip(tickets, outcomes, strict=True):
            ticket.outcome = outcome
        self._events.at(self._events.now + reading.train_s + reading.publish_s, self._stepped, reading)

    def resize_trainer(self, trainers: int) -> None:
        roles = self.coordinator.roles
        seconds = RECOVERY_S if roles.trainers > roles.slots else self._profile.move_s
        done_at = self._events.now + (0.0 if self._free_moves else seconds)
        self._events.at(done_at, lambda _: self.coordinator.trainer_resized(self._events.now))

    def use_slots(self, slots: int) -> None:
        self._most_slots = slots if slots < self._learner.conditions.slots else sys.maxsize
        if self._usable_slots > self.coordinator.roles.slots and not self._starting:
            self._starting = True
            self._hold(self._usable_slots)
            self._events.at(self._events.now + START_S, self._started)

    def discard(self, tickets: list[Ticket]) -> None:
        self._parked.clear()
        self._prompts.again += [self._groups.pop(ticket.id).difficulty for ticket in tickets]
        for slot in sorted(self._awake):
            freed = len(self._engines[slot].hand_over()) + self._engines[slot].take_freed()
            self._events.at(self._events.now, partial(self._report, slot, whole=[]), freed)

    @property
    def _usable_slots(self) -> int:
        return min(self._learner.conditions.slots, self._most_slots)

    def _new_engine(self, report: Callable[[int, list[Group]], None]) -> SimulatedEngine:
        return SimulatedEngine(self._events, self._costs, self._readings, report)

    def _hold(self, slots: int) -> None:
        self._held_s = self.slot_seconds(self._events.now)
        self._held_since = self._events.now
        self._held = slots

    def _started(self, _: object) -> None:
        self._starting = False
        self._fit_cluster()

    def _fit_cluster(self) -> None:
        coordinator = self.coordinator
        slots = self._usable_slots
        if slots != coordinator.roles.slots and not (coordinator.roles.moving or self._starting):
            self._hold(slots)
            coordinator.cluster_resized(slots, self._events.now)
        coordinator.spare_slots = self._learner.conditions.slots - slots

    def _is_free_move(self, slot: int) -> bool:
        """Waking is free at the start of a run, and for a baseline with free moves. Lending is never free."""
        return slot >= self.coordinator.roles.trainers and (self._free_moves or self._events.now == 0)

    def _report(self, slot: int, freed_seats: int, whole: list[Group]) -> None:
        self.coordinator.sampled(slot, freed_seats, self._events.now, self._engines[slot].kv_tokens)
        for group in whole:
            self._score(group, slot)

    def _score(self, group: Group, slot: int, episodes: Sequence[EpisodeReading] = ()) -> None:
        now = self._events.now
        scoring_s = self._costs.reward_s
        wait_s = self._take_scorer()
        outcome = Outcome(
            oldest_version=group.oldest_version,
            prompt_tokens=group.prompt,
            response_tokens=group.lengths,
            skipped=group.skipped,
            reward_s=wait_s + scoring_s,
            scoring_s=scoring_s,
            newest_version=self._engines[slot].version,
            episodes=episodes,
        )
        self._events.at(now + wait_s + scoring_s, self._scored, (group.id, outcome))

    def _take_scorer(self) -> float:
        """Book a reward worker for one group, and return how long the group waits for it."""
        if not self._scorers_free_at:
            return 0.0
        now = self._events.now
        wait_s = max(0.0, self._scorers_free_at[0] - now)
        heapq.heapreplace(self._scorers_free_at, now + wait_s + self._costs.reward_s)
        return wait_s

    def _scored(self, scored: tuple[int, Outcome]) -> None:
        group_id, outcome = scored
        if group_id in self._groups:
            self.coordinator.scored(group_id, outcome, self._events.now)

    def _load(self, order: tuple[int, int, float]) -> None:
        slot, version, seconds = order
        self._arrives_at.pop(slot, None)
        self._events.at(self._engines[slot].pause(seconds, version), self._loaded, (slot, seconds))
        self._engines[slot].stop_holding()

    def _loaded(self, load: tuple[int, float]) -> None:
        self.coordinator.loaded(*load, self._events.now)

    def _released(self, release: tuple[int, dict[int, list[Rollout]]]) -> None:
        slot, handed_over = release
        self.coordinator.sampled(slot, self._engines[slot].take_freed(), self._events.now)
        unfinished = {group: len(handed_over[group]) for group in sorted(handed_over) if group in self._groups}
        for group in unfinished:
            self._parked[group] += handed_over[group]
        self.coordinator.released(slot, unfinished, self._events.now)

    def _stepped(self, reading: TrainerReading) -> None:
        self.coordinator.decoded(self._take_readings())
        self.coordinator.stepped(reading, self._events.now)
        if self.coordinator.finished:
            self._events.stop()
            return
        costs = self._learner.conditions.costs
        if costs != self._costs:
            self._costs = costs
            for engine in self._engines.values():
                engine.set_costs(costs)
        self._fit_cluster()

    def _take_readings(self) -> list[DecodeReading]:
        return [sums.take(self._learner.jitter()) for sums in self._readings if sums.steps]
