"""The event queue and clock of a simulation."""

import gc
import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Events:
    """Runs events in time order. Ties run in the order they were scheduled, so a seed determines the whole run."""

    def __init__(self, collects_garbage: bool = False) -> None:
        """A plain simulation makes millions of tuples but no reference cycles, so collecting only costs it time."""
        self._collects_garbage = collects_garbage
        self.now = 0.0
        self.queue: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self.order = count()
        self._running = True

    def at(self, time: float, action: Callable[[Any], None], argument: Any = None) -> None:
        heapq.heappush(self.queue, (time, next(self.order), action, argument))

    def stop(self) -> None:
        self._running = False

    def run(self) -> bool:
        """Runs the events. Returns True if `stop` was called, and False if the queue ran empty."""
        queue = self.queue
        pop = heapq.heappop
        collecting = gc.isenabled()
        if not self._collects_garbage:
            gc.disable()
        try:
            while queue and self._running:
                self.now, _, action, argument = pop(queue)
                action(argument)
        finally:
            if collecting:
                gc.enable()
        return not self._running
