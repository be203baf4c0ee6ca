"""Admits groups, routes them to samplers, enforces the staleness limit, and chooses each batch.

A group's deadline is the last weight version that may train on it. When that version comes, the group is "due" and the
trainer waits for it. Dropping it instead would favour short responses.

With an environment, a group is admitted without seats, and takes one only for as long as each turn is generated.
"""

import heapq
import math
from collections import Counter, OrderedDict
from itertools import cycle

from controller.knobs import Knobs
from controller.policy import Batching
from trimtab.scheduling.admission import Pool, Window
from trimtab.scheduling.ledger import Ledger, Outcome, Ticket
from trimtab.scheduling.routing import SamplerLoad, straggler_weights

MOST_REPLACED_BATCHES = 10
"""Once this many batches' worth of groups have been replaced, a step goes ahead with what it has."""


class Scheduler:
    def __init__(self, knobs: Knobs, group_size: int, max_groups: int | None = None) -> None:
        self.knobs = knobs
        self.episodes: int | None = None
        """With an environment, how many episodes may be in flight."""
        self.batch_growth = 1.0
        """The batch size of the latest batch taken, as a multiple of the size before."""
        self._taken_size = knobs.batch_groups
        self.batching = Batching()
        self.version = 0
        self.ledger = Ledger()
        self.samplers: dict[int, SamplerLoad] = {}
        self.training: list[Ticket] = []
        self._group_size = group_size
        self._max_groups = max_groups
        self._window = Window()
        self._pool = Pool()
        self._queued = 0
        self._with_room: set[int] = set()  # samplers with a free seat, or room in their queue
        self._handed_back: OrderedDict[int, Ticket] = OrderedDict()
        self._ready: list[tuple[int, int, Ticket]] = []  # a heap, by deadline and then by age
        self._unready: Counter[int] = Counter()  # groups by deadline
        self._replaced = self._replaced_in_step = 0  # groups, ready or in training, that don't count toward a batch

    def set_knobs(self, knobs: Knobs) -> None:
        raised = knobs.max_staleness > self.knobs.max_staleness
        self.knobs = knobs
        if raised:
            self._extend_deadlines()
        self._find_samplers_with_room()

    def queue_ahead(self, rollouts: int) -> None:
        """Let each sampler queue this many rollouts beyond its seats, up to as many again as it has seats."""
        self._queued = rollouts
        self._find_samplers_with_room()

    def add_sampler(self, slot: int, version: int) -> None:
        self.samplers[slot] = SamplerLoad(version)
        self._with_room.add(slot)

    def remove_sampler(self, slot: int) -> None:
        self.samplers.pop(slot, None)
        self._with_room.discard(slot)

    def hand_back(self, group_id: int, unfinished: int) -> None:
        """Queue a group for another sampler. It keeps its deadline."""
        ticket = self.ledger.outstanding[group_id]
        ticket.unfinished = unfinished + (ticket.unfinished if group_id in self._handed_back else 0)
        ticket.slot = None
        self._handed_back[group_id] = ticket

    def turns_ready(self, group_id: int, count: int) -> tuple[int, Ticket] | None:
        """Send turns back to the sampler that has their prefixes, even if they must queue there. If it has left, or
        these are the group's first turns, the group waits for any sampler."""
        ticket = self.ledger.outstanding[group_id]
        load = None if ticket.slot is None else self.samplers.get(ticket.slot)
        if ticket.slot is None or load is None or load.version < ticket.version:
            self.hand_back(group_id, count)
            return None
        ticket.unfinished = count
        load.rollouts += count
        if not self._has_room(load):
            self._with_room.discard(ticket.slot)
        return ticket.slot, ticket

    def admit_episodes(self, now: float) -> list[Ticket]:
        """Admit as many groups as the free seats would hold. Their environments have to start before they take any."""
        if not self.episodes:
            return []
        room = min(self._room_for_episodes(), self._groups_allowed())
        if not room:
            return []
        free = sum(self._full - self.samplers[slot].rollouts for slot in self._with_room)
        return [self._admit(self.version, now) for _ in range(min(room, math.ceil(free / self._group_size)))]

    @property
    def episodes_in_flight(self) -> int:
        return self._unready.total() * self._group_size

    @property
    def short_of_episodes(self) -> bool:
        """Whether only the limit on episodes keeps free seats empty."""
        return not self._groups_allowed() and self._room_for_episodes() > 0

    def rollouts_finished(self, slot: int, count: int) -> bool:
        """Free the seats of finished rollouts, and return whether that left the sampler empty."""
        load = self.samplers.get(slot)
        if not count or load is None:
            return False
        load.rollouts -= count
        if not load.rollouts:
            load.cache_share = 0.0
        if self._has_room(load):
            self._with_room.add(slot)
        return not load.rollouts

    def cache_filled(self, slot: int, share: float) -> None:
        if load := self.samplers.get(slot):
            load.cache_share = share
            if self._has_room(load):
                self._with_room.add(slot)
            else:
                self._with_room.discard(slot)

    def dispatch(self, now: float) -> list[tuple[int, Ticket]]:
        """Give groups to the least loaded samplers, while there are free seats and groups to give."""
        if not self._with_room:
            return []
        room = 0 if self.episodes else self._room()
        if not (room or self._handed_back):
            return []
        # Weights older than this would give a new group a deadline that has passed by the next step.
        next_version = self.version + 1 if self.training else self.version
        oldest_usable = next_version - self._limit
        spared = straggler_weights(self.ledger.outstanding.values(), self.version, len(self.samplers))
        emptiest = [(self.samplers[slot].rollouts + self._group_size * spared[slot], slot) for slot in self._with_room]
        heapq.heapify(emptiest)
        routed = []
        while emptiest and (room or self._handed_back):
            burden, slot = heapq.heappop(emptiest)
            load = self.samplers[slot]
            needed = next(iter(self._handed_back.values())).version if self._handed_back else oldest_usable
            if load.version < needed:
                continue
            if self._handed_back:
                _, ticket = self._handed_back.popitem(last=False)
            else:
                ticket = self._admit(load.version, now)
                room -= 1
            ticket.slot = slot
            routed.append((slot, ticket))
            load.rollouts += ticket.unfinished
            if self._has_room(load):
                heapq.heappush(emptiest, (burden + ticket.unfinished, slot))
            else:
                self._with_room.remove(slot)
        return routed

    @property
    def in_lockstep(self) -> bool:
        """Whether groups go out by `deal`. An episode's turns can't, as they come whenever its tools answer."""
        return self.batching.lockstep and not self._limit and not self.episodes

    def deal(self, now: float) -> list[tuple[int, Ticket]]:
        """Give all the groups that the batch lacks to the samplers in turn, however many seats they have.

        Filling seats as they come free lets timing choose each group's engine and the rows beside it, and those decide
        its random draws and its rounding. So groups that replace others also wait, until the last deal is scored.
        """
        if self.training or not self.samplers:
            return []
        tickets = list(self._handed_back.values())
        self._handed_back.clear()
        if not self._unready:
            tickets += [self._admit(self.version, now) for _ in range(self._room())]
        routed = list(zip(cycle(sorted(self.samplers)), tickets, strict=False))
        for slot, ticket in routed:
            ticket.slot = slot
            self.samplers[slot].rollouts += ticket.unfinished
        self._find_samplers_with_room()
        return routed

    def scored(self, group_id: int, outcome: Outcome, now: float) -> None:
        ticket = self.ledger.outstanding[group_id]
        if outcome.oldest_version < ticket.version:
            raise RuntimeError(f"group {group_id} began at version {outcome.oldest_version}, not {ticket.version}")
        ticket.outcome = outcome
        self._settle(ticket)
        heapq.heappush(self._ready, (ticket.deadline, ticket.id, ticket))
        if outcome.replaced:
            self._replaced += 1
            if self.batching.pool_batches and self._replaced < MOST_REPLACED_BATCHES * self.knobs.batch_groups:
                self._pool.left += 1
        self._window.group_made(now - ticket.admitted_s)

    def failed(self, group_id: int) -> None:
        ticket = self.ledger.outstanding[group_id]
        self._settle(ticket)
        self._handed_back.pop(group_id, None)
        self.ledger.close(ticket, "failed")

    @property
    def can_step(self) -> bool:
        return not self.training and self._has_batch() and not self._awaits_due_group()

    @property
    def waits_for_deadline(self) -> bool:
        return self._awaits_due_group() and self._has_batch()

    @property
    def groups_short_of_seats(self) -> int:
        """How many of the groups that the next step needs would come sooner if there were more samplers."""
        if self._with_room:
            return 0
        lacking = self.knobs.batch_groups - len(self._ready) + self._replaced if self._room() else 0
        return max(len(self._handed_back), lacking)

    def take_batch(self) -> list[Ticket]:
        """Return the next step's groups, or none if it must wait. Every due group goes, even beyond the batch size."""
        if not self.can_step:
            return []
        ready = self._ready
        restarts = self.batching.restarts
        size = self.knobs.batch_groups
        self.batch_growth = size / self._taken_size
        self._taken_size = size
        while ready and (size > 0 or (ready[0][0] <= self.version and not restarts)):
            _, _, ticket = heapq.heappop(ready)
            self.training.append(ticket)
            if _is_replaced(ticket):
                self._replaced -= 1
            else:
                size -= 1
        self._replaced_in_step = sum(map(_is_replaced, self.training))
        return self.training

    def restart_the_rest(self) -> list[Ticket]:
        """In on-policy pools, drop every group that missed the step. Its prompt goes back into the pool."""
        if not self.batching.restarts:
            return []
        in_step = set(self.training)
        rest = [ticket for ticket in self.ledger.outstanding.values() if ticket not in in_step]
        for ticket in rest:
            self.ledger.close(ticket, "dropped")
        self._ready = []
        self._unready = Counter()
        self._handed_back = OrderedDict()
        self._replaced = 0
        self._pool.left += len(rest)
        return rest

    def finish_step(self, busy_s: float) -> None:
        for ticket in self.training:
            self.ledger.close(ticket, "trained")
        self._window.step_taken(len(self.training), busy_s)
        self.training = []
        self._replaced_in_step = 0
        self.version += 1

    @property
    def _limit(self) -> int:
        return 0 if self.batching.restarts else self.knobs.max_staleness

    @property
    def _full(self) -> int:
        return self.knobs.concurrency + min(self._queued, self.knobs.concurrency)

    def _has_room(self, load: SamplerLoad) -> bool:
        return load.rollouts < self._full and not load.cache_is_full

    def _find_samplers_with_room(self) -> None:
        self._with_room = {slot for slot, load in self.samplers.items() if self._has_room(load)}

    def _room_for_episodes(self) -> int:
        too_late = self.training and not self._limit  # the group would fall due before it could be trained
        return self._room() if self._with_room and not (self._handed_back or too_late) else 0

    def _groups_allowed(self) -> int:
        return max(0, max(1, self.episodes // self._group_size) - self._unready.total()) if self.episodes else 0

    def _admit(self, version: int, now: float) -> Ticket:
        ticket = self.ledger.issue(now, version, version + self._limit, self._group_size)
        self._unready[ticket.deadline] += 1
        self._pool.left = max(0, self._pool.left - 1)
        return ticket

    def _extend_deadlines(self) -> None:
        """Apply a raised staleness limit to groups already in flight. Otherwise the trainer keeps waiting for them."""
        outstanding = self.ledger.outstanding.values()
        for ticket in outstanding:
            ticket.deadline = max(ticket.deadline, ticket.version + self._limit)
        self._ready = sorted((ticket.deadline, ticket.id, ticket) for _, _, ticket in self._ready)
        self._unready = Counter(ticket.deadline for ticket in outstanding if ticket.outcome is None)

    def _settle(self, ticket: Ticket) -> None:
        self._unready[ticket.deadline] -= 1
        if not self._unready[ticket.deadline]:
            del self._unready[ticket.deadline]

    def _awaits_due_group(self) -> bool:
        return self.version in self._unready and not self.batching.restarts

    def _has_batch(self) -> bool:
        """Return whether a full batch is ready. A short one will do at the end of a pool or of the run."""
        ready = len(self._ready)
        size = self.knobs.batch_groups
        full = ready - self._replaced >= size or self._replaced >= MOST_REPLACED_BATCHES * size
        return full or (ready > 0 and not self._unready and not self._room())

    def _room(self) -> int:
        """Return how many more groups may be admitted."""
        batch = self.knobs.batch_groups
        outstanding = len(self.ledger.outstanding)
        if batches := self.batching.pool_batches:
            batches = batches if self.batching.restarts else min(batches, self._limit + 1)
            room = self._pool.room(batches * batch, outstanding)
        else:
            # The limit is a backstop: more than this could not be trained in time without oversized steps.
            room = min(self._window.size(batch), (self._limit + 1) * batch) - outstanding
            if self._replaced < MOST_REPLACED_BATCHES * batch:
                room += self._replaced + self._replaced_in_step
        if self._max_groups is not None:
            room = min(room, self._max_groups - self.ledger.closed["trained"] - outstanding)
        return max(0, room)


def _is_replaced(ticket: Ticket) -> bool:
    return bool(ticket.outcome and ticket.outcome.replaced)
