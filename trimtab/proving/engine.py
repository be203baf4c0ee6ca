"""A simulated engine whose rollouts have no length in advance. Each ends where its real rollout does.

A seated rollout decodes `token_scale` simulated tokens for each real one. When it comes to the end of the real tokens
that exist, the real engine takes a step, which adds a token to the rollouts of every simulated engine. That keeps pace
with the fastest of them, so a rollout on a slower one rests whenever its real tokens are too far ahead.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

from controller.model.costs import Costs
from trimtab.proving.sampling import Sampling, Turn
from trimtab.simulation.engine import DecodeSums, SimulatedEngine
from trimtab.simulation.events import Events
from trimtab.simulation.rollouts import Group, Rollout

MOST_LEAD_TOKENS = 256
"""No real token is generated more than this many simulated tokens early, which is a few seconds of decoding."""


@dataclass(slots=True, eq=False)
class Track:
    """Follows one real rollout or episode through the simulated engines. It is the `episode` of each of its turns."""

    group: Group
    turn: Turn
    waits_s: list[float]
    observed_tokens: int = 0
    """The length of the observation before the present turn."""
    cached_on: int | None = None
    cached_at: float = 0.0


class PacedEngine(SimulatedEngine):
    def __init__(
        self,
        events: Events,
        costs: Costs,
        readings: list[DecodeSums],
        report: Callable[[int, list[Group]], None],
        sampling: Sampling,
        token_scale: int,
        take_real_step: Callable[[], None],
    ) -> None:
        self._take_real_step = take_real_step
        self._sampling = sampling
        self._token_scale = token_scale
        super().__init__(events, costs, readings, report)

    def far_ahead(self) -> Iterator[Turn]:
        """The seated turns whose next real token isn't nearly due."""
        step: float = self._step
        if self._ahead:
            step += self._ahead * max(0.0, self._events.now - self._clock) / self._ahead_s
        for last, _, group, _ in self._running.values():
            turn: Turn = group.episode.turn
            decoded = group.lengths[0] - (last - step)
            if len(turn.rollout.tokens) * self._token_scale - decoded > MOST_LEAD_TOKENS:
                yield turn

    def hand_over(self) -> list[Rollout]:
        unfinished = super().hand_over()
        self._sampling.unseat(group.episode.turn for group, _, _ in unfinished)
        return unfinished

    def _fill_seats(self) -> None:
        earlier = self._serial
        super()._fill_seats()
        for serial in range(earlier + 1, self._serial + 1):
            _, _, group, _ = self._running[serial]
            self._sampling.seat(group.episode.turn)

    def _preempt(self) -> None:
        super()._preempt()
        group, _, _ = self._waiting[0]
        self._sampling.unseat([group.episode.turn])

    def _ring(self, alarm: int) -> None:
        if alarm == self._alarm:
            self._lengthen(self._step + self._ahead)
        super()._ring(alarm)

    def _lengthen(self, step: int) -> None:
        """Put off the end of each rollout that would end by this decode step, unless its real one ends there too."""
        due = []
        while self._finishing and self._finishing[0][0] <= step:
            due.append(heappop(self._finishing))
        for last, serial, group, tokens in due:
            if serial in self._running:
                more = self._tokens_beyond(group.episode.turn, group.lengths[0])
                group.lengths[0] += more
                self._running[serial] = entry = (last + more, serial, group, tokens + more)
                heappush(self._finishing, entry)

    def _tokens_beyond(self, turn: Turn, decoded: int) -> int:
        """How many more simulated tokens a turn surely has. One that hasn't ended has at least one more real token."""
        real = turn.rollout.tokens
        while not turn.done and len(real) * self._token_scale < decoded:
            self._take_real_step()
        known = len(real) if turn.done else len(real) + 1
        return known * self._token_scale - decoded
