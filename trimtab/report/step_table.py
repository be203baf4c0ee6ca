"""A run's steps as columns of numbers. As objects, the steps of a long run would take gigabytes."""

import math
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from controller.model.fitting import Array
from trimtab.records.bottleneck import RECENT_STEPS
from trimtab.report.records import Step

SLOT_STATES = ("training", "starved", "syncing", "switching", "blocked", "generating")
NUMBERS = tuple(name for name in Step.model_fields if name not in ("ess_by_lag", "slot_s", "decode"))
COLUMNS = (*NUMBERS, *(f"slot_s/{state}" for state in SLOT_STATES))


class Rows:
    """A growing table of floats, with NaN for a missing value. Its first column is the step, which never falls."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._values) // self._width

    def add(self, row: Iterable[float | None]) -> None:
        self._values.extend([math.nan if value is None else value for value in row])

    def drop_from(self, step: int) -> None:
        kept = bisect_left(range(len(self)), float(step), key=lambda row: self._values[row * self._width])
        del self._values[kept * self._width :]

    def as_array(self) -> Array:
        """A view, after which the table can't grow."""
        return np.frombuffer(self._values, dtype=float).reshape(-1, self._width)


class StepTable:
    """Steps in order. One that was taken again from a checkpoint replaces the lost one, and all that followed that."""

    def __init__(self) -> None:
        self.decode = Rows(6)
        """The step, and the engine steps, sequences, KV tokens, prefill tokens and seconds of one reading."""
        self.lags = Rows(4)
        """The step, a lag, and the tokens and the ESS at that lag."""
        self.earliest: list[dict[str, Any]] = []
        self.latest: deque[dict[str, Any]] = deque(maxlen=RECENT_STEPS)
        """The whole records at the two ends, from which the bottleneck is judged."""
        self._numbers = Rows(len(COLUMNS))

    def __len__(self) -> int:
        return len(self._numbers)

    def column(self, field: str) -> Array:
        return self._numbers.as_array()[:, COLUMNS.index(field)]

    def add(self, step: Step) -> None:
        if self.latest and self.latest[-1]["step"] >= step.step:
            self._drop_from(step.step)
        slot_s = step.slot_s or {}
        self._numbers.add([*(getattr(step, name) for name in NUMBERS), *map(slot_s.get, SLOT_STATES)])
        for each in step.decode or ():
            self.decode.add([step.step, each.steps, each.sequences, each.kv_tokens, each.prefill_tokens, each.seconds])
        for lag, (tokens, ess) in (step.ess_by_lag or {}).items():
            self.lags.add([step.step, lag, tokens, ess])
        record = step.model_dump(exclude_unset=True)
        self.latest.append(record)
        if len(self.earliest) <= RECENT_STEPS:
            self.earliest.append(record)

    def _drop_from(self, step: int) -> None:
        for rows in (self._numbers, self.decode, self.lags):
            rows.drop_from(step)
        for records in (self.earliest, self.latest):
            while records and records[-1]["step"] >= step:
                records.pop()
