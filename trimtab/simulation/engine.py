"""A simulated engine. It follows every rollout, but jumps over the decode steps in which none starts or ends."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush

from controller.model.costs import Costs
from controller.observation import DecodeReading
from trimtab.simulation.events import Events
from trimtab.simulation.rollouts import Group, Rollout

KV_WATERMARK = 0.99
"""A waiting rollout starts only if the KV cache stays within this share. Otherwise it would be preempted at once."""


@dataclass(slots=True)
class DecodeSums:
    """A `DecodeReading` that is still being added to."""

    steps: int = 0
    sequences: float = 0.0
    kv_tokens: float = 0.0
    prefill_tokens: float = 0.0
    seconds: float = 0.0

    def take(self, jitter: float) -> DecodeReading:
        """Returns the sums, with the time multiplied by `jitter`, and starts again from 0."""
        reading = DecodeReading(self.steps, self.sequences, self.kv_tokens, self.prefill_tokens, self.seconds * jitter)
        self.steps = 0
        self.sequences = self.kv_tokens = self.prefill_tokens = self.seconds = 0.0
        return reading


class SimulatedEngine:
    def __init__(
        self, events: Events, costs: Costs, readings: list[DecodeSums], report: Callable[[int, list[Group]], None]
    ) -> None:
        """The engine adds its decode timings to `readings`, at the index of the batch size's bit length.

        It calls `report` with the number of freed seats and the groups that have finished.
        """
        self.version = 0
        self.concurrency = 1
        self.preemptions = 0
        self._events = events
        self._readings = readings
        self._report = report
        self._queue, self._order = events.queue, events.order  # skips a call to `events.at` for every rollout
        self._waiting: deque[Rollout] = deque()
        self._held: list[Rollout] | None = None
        self._running: dict[int, tuple[int, int, Group, int]] = {}  # by serial number, so the newest is last
        self._finishing: list[tuple[int, int, Group, int]] = []  # a heap of (last step, serial, group, final tokens)
        self._serial = 0  # of the latest rollout to start
        self._step = 0  # decode steps so far
        self._kv = 0  # tokens in the KV cache
        self._freed = 0  # seats freed since the last report
        self._clock = 0.0  # the simulated time that the fields above describe
        self._ahead = 0  # decode steps until the next event
        self._ahead_s = 0.0  # the time of those steps
        self._count = 0  # rollouts running in those steps
        self._first_s = 0.0  # the time of the first of them
        self._growth_s = 0.0  # how much longer each takes than the last
        self._reading = readings[0]
        self._alarm = 0  # the number of the latest alarm; earlier alarms are ignored
        self.set_costs(costs)

    def set_costs(self, costs: Costs) -> None:
        curve = costs.latency
        self._catch_up()
        self._terms = curve.base_s, curve.per_sequence_s, curve.per_kv_token_s, curve.knee_sequences, curve.past_knee_s
        self._prefill_s = costs.prefill_token_s
        self._capacity = int(costs.kv_capacity_tokens)
        self._resume()

    def submit(self, rollouts: list[Rollout]) -> None:
        if self._held is not None:
            self._held += rollouts
            return
        queued_behind_others = bool(self._waiting)
        self._waiting += rollouts
        if not queued_behind_others and len(self._running) < self.concurrency:
            self._catch_up()
            self._resume()

    def hold(self) -> None:
        """While new weights are on their way, the rollouts that are meant for them must wait."""
        self._held = []

    def stop_holding(self) -> None:
        held = self._held
        self._held = None
        if held:
            self.submit(held)

    def set_concurrency(self, rollouts: int) -> None:
        self._catch_up()
        self.concurrency = rollouts
        self._resume()

    def pause(self, seconds: float, version: int | None = None) -> float:
        """Pauses the engine after its current decode step, and returns the time at which it resumes."""
        self._catch_up()
        self._clock += seconds
        done_at = self._clock
        if version is not None:
            self.version = version
        self._resume()
        return done_at

    def hand_over(self) -> list[Rollout]:
        self._catch_up()
        running = [(group, tokens, max(1, last - self._step)) for last, _, group, tokens in self._running.values()]
        unfinished = [*running, *self._waiting, *(self._held or ())]
        self._waiting = deque()
        if self._held:
            self._held = []
        self._running = {}
        self._finishing = []
        self._kv = 0
        self._resume()
        return unfinished

    @property
    def kv_tokens(self) -> int:
        return self._kv

    @property
    def free_kv_tokens(self) -> int:
        return self._capacity - self._kv

    def take_freed(self) -> int:
        freed = self._freed
        self._freed = 0
        return freed

    def _decode(self, steps: int, seconds: float) -> None:
        count = self._count
        reading = self._reading
        reading.steps += steps
        reading.sequences += steps * count
        reading.kv_tokens += steps * (self._kv + count * (steps - 1) / 2)
        reading.seconds += seconds
        self._clock += seconds
        self._step += steps
        self._kv += steps * count

    def _catch_up(self) -> None:
        """Advances the engine's state to the current time, for a call that arrives between two events."""
        behind_s = self._events.now - self._clock
        if behind_s > 0 and self._ahead:
            first_s, growth_s = self._first_s, self._growth_s
            steps = math.ceil(2 * behind_s / (first_s + math.sqrt(first_s**2 + 2 * growth_s * behind_s)))
            steps = min(steps, self._ahead)
            self._decode(steps, steps * (first_s + growth_s * (steps - 1) / 2))
        self._clock = max(self._clock, self._events.now)
        self._ahead = 0

    def _ring(self, alarm: int) -> None:
        if alarm != self._alarm:
            return
        self._decode(self._ahead, self._ahead_s)
        finishing = self._finishing
        running = self._running
        step = self._step
        whole = []
        while finishing and finishing[0][0] <= step:
            _, serial, group, tokens = heappop(finishing)
            if running.pop(serial, None):  # a preempted rollout is no longer there
                self._kv -= tokens
                self._freed += 1
                group.left -= 1
                if not group.left:
                    whole.append(group)
        while self._kv + self._count > self._capacity and len(running) > 1:
            self._preempt()
        self._resume()
        # The scheduler needs a report only when a group finishes, or when a full engine first has a free seat.
        if whole or 0 < self.concurrency - self._count - len(self._waiting) <= self._freed:
            self._report(self.take_freed(), whole)

    def _preempt(self) -> None:
        """Evicts the newest rollout, as vLLM does. The rollout is prefilled again when it resumes."""
        _, (last, _, group, tokens) = self._running.popitem()
        self._kv -= tokens - (last - self._step)
        self._waiting.appendleft((group, tokens, last - self._step))
        group.prefilled_on = None
        group.moved_for_free = False
        self.preemptions += 1

    def _resume(self) -> None:
        """Fills the free seats, and sets an alarm for when the next rollout finishes or the KV cache fills."""
        if self._waiting:
            self._fill_seats()
        self._alarm += 1
        self._count = count = len(self._running)
        if not count:
            self._ahead = 0
            return
        base_s, sequence_s, kv_token_s, knee, past_knee_s = self._terms
        first_s = base_s + sequence_s * count + kv_token_s * self._kv
        if count > knee:
            first_s += past_knee_s * (count - knee)
        steps = self._finishing[0][0] - self._step
        if self._kv + steps * count > self._capacity:
            steps = max(1, (self._capacity - self._kv) // count)
        # Every running rollout grows by a token a step, so each step takes `growth_s` longer than the last.
        self._first_s = first_s
        self._growth_s = growth_s = kv_token_s * count
        self._ahead = steps
        self._ahead_s = seconds = steps * (first_s + growth_s * (steps - 1) / 2)
        self._reading = self._readings[count.bit_length()]
        heappush(self._queue, (self._clock + seconds, next(self._order), self._ring, self._alarm))

    def _fill_seats(self) -> None:
        running, waiting, finishing = self._running, self._waiting, self._finishing
        free = self.concurrency - len(running)
        room = KV_WATERMARK * self._capacity
        prefill_tokens = 0
        while waiting and free > 0:
            group, tokens, left = waiting[0]
            context = tokens - left
            if self._kv + context > room and running:
                break
            waiting.popleft()
            if not group.moved_for_free:  # a group shares its prompt's prefill
                prefill_tokens += context - group.prompt if group.prefilled_on is self else context
            if group.prefilled_on is not self:
                group.prefilled_on = self
                group.oldest_version = min(group.oldest_version, self.version)
            self._serial = serial = self._serial + 1
            running[serial] = entry = (self._step + left, serial, group, tokens)
            heappush(finishing, entry)
            self._kv += context
            free -= 1
        if prefill_tokens:
            seconds = prefill_tokens * self._prefill_s
            reading = self._readings[len(running).bit_length()]
            reading.prefill_tokens += prefill_tokens
            reading.seconds += seconds
            self._clock += seconds
