"""Books every slot's time to one state, so that the states always sum to wall time."""

from typing import Literal, get_args

SlotState = Literal["generating", "training", "syncing", "switching", "starved", "blocked"]
STATES: tuple[SlotState, ...] = get_args(SlotState)


class SlotClock:
    """A trainer with no batch is starved, and a sampler with no rollouts is blocked."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[SlotState, float]] = {}
        self._seconds: dict[str, float] = dict.fromkeys(STATES, 0.0)

    def enter(self, slot: int, state: SlotState, now: float) -> None:
        if slot not in self._open or self._open[slot][0] != state:
            self.remove(slot, now)
            self._open[slot] = state, now

    def remove(self, slot: int, now: float) -> None:
        if slot in self._open:
            state, since = self._open.pop(slot)
            self._seconds[state] += now - since

    def rebook(self, slot: int, state: SlotState, seconds: float, now: float) -> None:
        """Book the slot's last `seconds` to `state`. A sync is reported only after it has ended."""
        if slot in self._open:
            current, since = self._open[slot]
            seconds = min(seconds, now - since)
            self._seconds[state] += seconds
            self._open[slot] = current, since + seconds

    def collect(self, now: float) -> dict[str, float]:
        """Return the slot-seconds in each state since the last call."""
        for slot, (state, since) in self._open.items():
            self._seconds[state] += now - since
            self._open[slot] = state, now
        seconds = self._seconds
        self._seconds = dict.fromkeys(STATES, 0.0)
        return seconds
