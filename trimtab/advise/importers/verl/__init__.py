"""Reads verl's console log, `step:N - key:value - ...`, and its file logger's `{"step": N, "data": {...}}`."""

import re
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from trimtab.advise.advice import Hints, Report
from trimtab.advise.coverage import unread_lines, unread_steps
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.fields import Values, amounts, json_object
from trimtab.advise.importers import Importer
from trimtab.advise.importers.verl.config import COUNTS, Config, gpus_and_ranks
from trimtab.advise.importers.verl.console import Records
from trimtab.advise.importers.verl.phases import IDLE, KEYS, STALENESS, UPDATES, step_of
from trimtab.advise.importers.verl.settings import COLOCATED, FULLY_ASYNC, ONE_STEP_OFF, SEPARATE_ASYNC
from trimtab.advise.learning import Curves
from trimtab.advise.timings import UNKNOWN_MODE, Mode, Run, Step

TIMER = re.compile(r"^(?:timing(?:_s|\(s\))?/)+")  # the fully asynchronous trainer writes the prefix twice
OCCASIONAL = re.compile(r"val[-/]|/testing|/save_checkpoint")
ESSENTIAL = re.compile(rf"{TIMER.pattern}(?:gen|update_actor|step)$")
JSON_KEY = re.compile(r'"(?:timing(?:_s|\(s\))?/|[\w/]{1,40}/idle_ratio")')
KEPT = {*KEYS, *COUNTS}


class Line(NamedTuple):
    step: int
    values: Values
    keys: tuple[str, ...]
    """The line's keys in order, less those that only some steps log. They tell a cut line from a whole line."""
    signals: Values


class Shape(NamedTuple):
    """What follows from a line's keys alone. Most lines have the same keys, so it is worked out once."""

    regular_keys: tuple[str, ...]
    names: dict[str, str]
    """For each key that is kept, its name without the timers' prefix."""


class Reader(Importer):
    formats = "verl's console log, or the JSON lines of its file logger"

    def __init__(self) -> None:
        super().__init__()
        self.curves = Curves(
            rewards="critic/score/mean",
            entropy="actor/entropy(_loss)?",
            grad_norm="actor/grad_norm",
            held_out_reward=r"val-core/.*/mean@\d+|val/test_score/.*",
        )
        self._records = Records()
        self._config = Config()
        self._damaged = 0
        self._lines: list[Line] = []
        self._shapes: dict[tuple[str, ...], Shape] = {}

    def feed(self, line: str) -> None:
        self._config.feed(line)
        self._lines += (self._line(*record, may_be_cut=True) for record in self._records.feed(line))
        if JSON_KEY.search(line):
            row = json_object(line)
            if isinstance(row.get("data"), dict) and isinstance(row.get("step"), int):
                self.add_row(row["step"], row["data"])
            else:
                self._damaged += 1

    def add_row(self, number: int, row: Values) -> None:
        line = self._line(number, row, may_be_cut=False)
        if line.values or line.signals:
            self._lines.append(line)

    def report(self, hints: Hints) -> Report | None:
        whole, cut = _whole_and_cut(self._all_lines())
        rows, repeated = _latest(whole)
        if not rows:
            return None
        for line in whole:
            self.curves.add_signals(line.step, line.signals)
        timed = [line for line in whole if line.values.keys() & {"gen", *UPDATES}]
        logged = [line.step for line in cut + timed]
        warnings = unread_steps(rows, logged, repeated) + unread_lines(self._damaged + self._records.strays)
        run = _run(list(rows.values()), hints, self._config)
        return diagnose(replace(run, warnings=warnings, in_use=self._config.settings), hints)

    def shortfall(self) -> str | None:
        if any(line.values.keys() & {"gen", "step", *UPDATES} for line in self._all_lines()):
            return "It has verl's timers, but no step has times for both timing_s/gen and timing_s/update_actor."
        if self._damaged or self._records.strays:
            return "It has verl's timers, but none is in a whole step line. Give the log as verl wrote it."
        return None

    def _all_lines(self) -> list[Line]:
        return self._lines + [self._line(*record, may_be_cut=True) for record in self._records.unfinished()]

    def _line(self, step: int, fields: Values, may_be_cut: bool) -> Line:
        keys = tuple(fields)
        if keys not in self._shapes:
            self._shapes[keys] = _shape_of(keys)
        shape = self._shapes[keys]
        values = amounts({name: fields[key] for key, name in shape.names.items()})
        return Line(step, values, shape.regular_keys if may_be_cut else (), self.curves.signals_in(fields))


def _shape_of(keys: tuple[str, ...]) -> Shape:
    # A key such as `step` or `reward` is a timer only behind the timers' prefix.
    names = {key: TIMER.sub("", key) for key in keys if "/" in key}
    return Shape(
        regular_keys=tuple(key for key in keys if not OCCASIONAL.search(key)),
        names={key: name for key, name in names.items() if name in KEPT},
    )


def _whole_and_cut(lines: list[Line]) -> tuple[list[Line], list[Line]]:
    """Returns the whole lines and the cut lines.

    A cut line has only the first keys of another line. It also lacks a timer that every step has, or is never followed
    by a later step.
    """
    shapes = sorted({line.keys for line in lines} - {()})
    went_on = {line.keys for line, following in pairwise(lines) if following.step > line.step}
    short = {keys: longer for keys, longer in pairwise(shapes) if longer[: len(keys)] == keys}
    lacking = set()
    for keys, longer in reversed(short.items()):
        if longer in lacking or any(map(ESSENTIAL.match, longer[len(keys) :])):
            lacking.add(keys)
    cut = lacking | (short.keys() - went_on)
    return [line for line in lines if line.keys not in cut], [line for line in lines if line.keys in cut]


def _latest(lines: list[Line]) -> tuple[dict[int, Values], set[int]]:
    """Returns the last attempt at each step, in order, and the steps whose earlier attempt had other figures."""
    rows: dict[int, Values] = {}
    extras: dict[int, Values] = {}
    repeated = set()
    for step, values, *_ in lines:
        if "gen" not in values:  # the fully asynchronous trainer logs its sync time and idle share on separate lines
            extras.setdefault(step, {}).update(values)
        elif not values.keys().isdisjoint(UPDATES):
            if rows.get(step, values) != values:
                repeated.add(step)
            rows[step] = values
    return {step: extras.get(step, {}) | rows[step] for step in sorted(rows)}, repeated


def _run(rows: list[Values], hints: Hints, config: Config) -> Run:
    """Works out which of verl's trainers wrote the rows, and on how many GPUs."""
    steps = [step_of(row) for row in rows]
    keys = {key for row in rows for key in row}
    split = hints.trainers or config.trainers, hints.samplers or config.samplers
    if keys & {"param_sync", *IDLE}:
        return Run("verl", steps, "asynchronous", FULLY_ASYNC, *split)
    if keys & {"generate_async", "sync_rollout_weights"}:
        return Run("verl", steps, "asynchronous", ONE_STEP_OFF, *split)
    gpus, ranks = gpus_and_ranks(rows[-1])
    mode = config.mode or _mode(steps, keys, hints, all_gpus_train=gpus is not None and gpus == ranks)
    trainers, samplers = _split_of(gpus, hints, config)
    if mode in ("synchronous", "colocated"):
        return Run("verl", steps, mode, COLOCATED, trainers, samplers)
    if all(split):
        trainers, samplers = split
    unknown = [] if mode else [UNKNOWN_MODE]
    return Run("verl", steps, mode, SEPARATE_ASYNC, trainers, samplers, unknown)


def _split_of(gpus: int | None, hints: Hints, config: Config) -> tuple[int | None, int | None]:
    """The trainers and the samplers. A role that the hints leave out has the rest of the job's GPUs."""
    if not gpus:
        return hints.trainers or config.trainers, hints.samplers or None
    trainers = hints.trainers or max(0, gpus - (hints.samplers or 0))
    return trainers, hints.samplers or max(0, gpus - trainers)


def _mode(steps: list[Step], keys: set[str], hints: Hints, all_gpus_train: bool) -> Mode | None:
    if "switch_wait" in keys or (hints.samplers and "update_weights" in keys):
        return "asynchronous"
    stale = any(step.staleness for step in steps)
    if STALENESS not in keys or hints.samplers == 0 or all_gpus_train:
        return "colocated" if stale else "synchronous"
    return "asynchronous" if stale else None  # all three modes of the V1 trainer log the same keys
