"""Keeps each engine's recent readings. A window is the interval between two successive readings."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from trimtab.advise.engines.scrape import Reading, Scrape

READINGS_KEPT = 3600
STEADY_WITHIN = 0.25
"""The most that the load may change in a window. Beyond this, the mean latency describes neither end's load."""


class Engine(NamedTuple):
    server: str
    model: str
    rank: str


class Point(NamedTuple):
    sequences: float
    kv_tokens: float | None
    latency_s: float


class History:
    def __init__(self) -> None:
        self.engines: dict[Engine, deque[Reading]] = {}

    def add(self, server: str, scrape: Scrape) -> None:
        for (model, rank), reading in scrape.readings().items():
            self.engines.setdefault(Engine(server, model, rank), deque(maxlen=READINGS_KEPT)).append(reading)

    def copy(self) -> "History":
        other = History()
        other.engines = {engine: readings.copy() for engine, readings in self.engines.items()}
        return other


def restarted(before: Reading, after: Reading) -> bool:
    """Whether the engine restarted. Its start time is checked too, as reset counters may have caught up already."""
    counters = (_growth(before, after, name) for name in ("token_gaps", "token_gaps_s", "preemptions"))
    return any(growth < 0 for growth in counters) or _growth(before, after, "started_at") != 0


def increase(readings: Sequence[Reading], counter: str) -> float:
    return sum(_growth(before, after, counter) for before, after in _windows(readings))


def points(readings: Sequence[Reading]) -> Iterator[Point]:
    """The mean time between two tokens of a sequence, for each window of steady load."""
    for before, after in _windows(readings):
        gaps = _growth(before, after, "token_gaps")
        gaps_s = _growth(before, after, "token_gaps_s")
        fewest, most = sorted((before.running or 0.0, after.running or 0.0))
        if gaps and gaps_s and fewest and most - fewest <= STEADY_WITHIN * most:
            start, end = kv_tokens(before), kv_tokens(after)
            mean_kv_tokens = None if start is None or end is None else (start + end) / 2
            yield Point((fewest + most) / 2, mean_kv_tokens, gaps_s / gaps)


def kv_tokens(reading: Reading) -> float | None:
    if reading.kv_share is None or reading.kv_capacity_tokens is None:
        return None
    return reading.kv_share * reading.kv_capacity_tokens


def _windows(readings: Sequence[Reading]) -> Iterator[tuple[Reading, Reading]]:
    return (window for window in pairwise(readings) if not restarted(*window))


def _growth(before: Reading, after: Reading, counter: str) -> float:
    old, new = getattr(before, counter), getattr(after, counter)
    return 0.0 if old is None or new is None else new - old
