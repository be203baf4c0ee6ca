"""A run's steps as columns of numbers. As objects, the steps of a long run would take gigabytes."""

import math
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from controller.model.fitting import Array
from trimtab.records.bottleneck import RECENT_STEPS
from trimtab.records.step_record import StepRecord

SLOT_STATES = ("training", "starved", "syncing", "switching", "blocked", "generating")
NUMBERS = (
    *("step", "time_s", "trainers", "samplers", "batch_groups", "max_staleness", "concurrency", "lending", "episodes"),
    *("turns_mean", "forked_share", "environment_wait_s", "environment_wait_max_s", "tool_calls", "tool_errors"),
    *("learning_rate", "groups", "taught_groups", "response_tokens_mean", "staleness_mean", "staleness_max"),
    *("ess", "sequence_ess", "noise_scale_groups", "noise_is_lower_bound", "entropy", "kl"),
    *("masked_share", "truncated_share", "collapsed", "reward_mean"),
    *("progress", "predicted_goodput", "measured_goodput", "moved", "move_s", "wanted_trainers", "rollbacks"),
    *("reward_gain", "reward_gain_error", "reward_gain_sum", "reward_gain_sum_error", "reward_gain_steps"),
    "reward_gain_bridged",
    *("held_out_reward", "kl_from_start", "cut_off_share"),
)
"""The fields of `StepRecord` that a report draws or sums over the whole run."""
COLUMNS = (*NUMBERS, *(f"slot_s/{state}" for state in SLOT_STATES))


class Spell(NamedTuple):
    """Steps in a row in which the watchdog gave one alarm, or saw one kind of plateau."""

    state: str
    cause: str | None
    first_step: int
    last_step: int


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
        self.earliest: list[StepRecord] = []
        self.latest: deque[StepRecord] = deque(maxlen=RECENT_STEPS)
        """The whole records at the two ends, from which the bottleneck is judged."""
        self.spells: list[Spell] = []
        self._numbers = Rows(len(COLUMNS))

    def __len__(self) -> int:
        return len(self._numbers)

    def column(self, field: str) -> Array:
        return self._numbers.as_array()[:, COLUMNS.index(field)]

    def add(self, step: StepRecord) -> None:
        if self.latest and self.latest[-1].step >= step.step:
            self._drop_from(step.step)
        self._numbers.add([*map(step.number, NUMBERS), *map(step.slot_s.get, SLOT_STATES)])
        for reading in step.decode:
            self.decode.add([step.step, *reading])
        for lag, (tokens, ess) in step.ess_by_lag.items():
            self.lags.add([step.step, lag, tokens, ess])
        self._add_to_spells(step)
        self.latest.append(step)
        if len(self.earliest) <= RECENT_STEPS:
            self.earliest.append(step)

    def _add_to_spells(self, step: StepRecord) -> None:
        state = step.alarm or step.plateau
        if not state:
            return
        last = self.spells[-1] if self.spells else None
        if last and last.state == state and last.last_step == step.step - 1:
            self.spells[-1] = last._replace(last_step=step.step)
        else:
            self.spells.append(Spell(state, step.alarm_cause if step.alarm else None, step.step, step.step))

    def _drop_from(self, step: int) -> None:
        begun = [spell for spell in self.spells if spell.first_step < step]
        self.spells = [spell._replace(last_step=min(spell.last_step, step - 1)) for spell in begun]
        for rows in (self._numbers, self.decode, self.lags):
            rows.drop_from(step)
        for records in (self.earliest, self.latest):
            while records and records[-1].step >= step:
                records.pop()
