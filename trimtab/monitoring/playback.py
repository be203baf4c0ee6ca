"""Slows a simulation to a chosen speed, so that it can be watched."""

import math
import time
from collections.abc import Callable

from trimtab.errors import InputError
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

LONGEST_SLEEP_S = 3600.0
"""The longest single sleep. A tiny speed gives waits that would overflow `time.sleep`."""


class Playback:
    """A listener that sleeps until each step is due. It must come first, so that it delays the other listeners."""

    def __init__(
        self,
        speed: float | None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        """`speed` is simulated seconds for each real second. None means as fast as possible."""
        if speed is not None and not speed > 0:
            raise InputError(f"--speed is {speed:g}, but it must be above 0; 60 plays an hour in a minute")
        self.last_step: StepRecord | None = None
        self._speed = speed or math.inf
        self._clock = clock
        self._sleep = sleep
        self._started_at = clock()

    def step(self, record: StepRecord) -> None:
        due_at = self._started_at + record.time_s / self._speed
        while (early_s := due_at - self._clock()) > 0:
            self._sleep(min(early_s, LONGEST_SLEEP_S))
        self.last_step = record

    def decision(self, record: DecisionRecord) -> None:
        pass
