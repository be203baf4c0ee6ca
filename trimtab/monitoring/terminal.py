"""Prints lines for the steps and for each change, and on a terminal keeps a live view below them.

Everything goes to standard error, so that standard output has only the result of `--json`.
"""

import errno
import os
import sys
import textwrap
from pathlib import Path
from typing import Any, Self, TextIO, cast

from rich.console import Console
from rich.text import Text

from trimtab.monitoring import library_logs
from trimtab.monitoring.formatting import WIDEST, counted, with_error
from trimtab.monitoring.live_view import LiveView
from trimtab.monitoring.readings import describe_change, describe_coverage
from trimtab.monitoring.status import Status
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord

COLUMNS = (
    ("step", "step", 5, "d"),
    ("time_s", "time s", 8, ".1f"),
    ("reward_mean", "reward", 6, ".3f"),
    ("response_tokens_mean", "length", 7, ".1f"),
    ("turns_mean", "turns", 5, ".1f"),
    ("trainers", "train", 5, "d"),
    ("samplers", "sample", 6, "d"),
    ("groups", "batch", 5, "d"),
    ("staleness_mean", "lag", 4, ".1f"),
    ("max_staleness", "limit", 5, "d"),
    ("concurrency", "concur", 6, "d"),
    ("ess", "ESS", 5, ".3f"),
    ("noise_scale_groups", "noise", 5, ".0f"),
    ("reward_gain", "gain", 7, "+.4f"),
    ("reward_gain_error", "error", 6, ".4f"),
)
"""The key, title, width and format of each column. They fit in 100 characters."""
HEADER_EVERY_LINES = 30
LINE_EVERY_S = 5.0
"""On a terminal, steps that end sooner than this after the last line get none, so that changes don't scroll away."""
FIRST_LINES = 3
"""So many steps get a line however fast they are."""
LARGER_BATCH = "a step also takes the groups that have reached the staleness limit, and any that were replaced"
SMALLER_BATCH = "a step takes fewer when no more groups are under way, as at the end of a pool or of the run"
WARNING = "warning: "
MOST_WARNINGS = 100


class _Forgiving:
    """A stream that drops what it can't write, so that a run survives the loss of its terminal or pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # closed for good; Python's flush at exit would fail the run
                with Path(os.devnull).open("w") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())

    def flush(self) -> None:
        """Does nothing, because `write` flushes."""


class Terminal:
    def __init__(self, every_step: bool = True, line_every_s: float | None = None) -> None:
        """Without `every_step`, only the changes are shown. `line_every_s` is the job's `monitor.line_every_s`."""
        self._every_step = every_step
        self._line_every_s = line_every_s
        stream = cast(TextIO, _Forgiving(sys.stderr))
        self._console = Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._status = Status()
        self._view: LiveView | None = None
        self._lines = 0
        self._explained_batches: set[bool] = set()
        self._printed_at_s = 0.0
        self._unprinted: StepRecord | None = None
        self.warnings: list[str] = []
        """The first warnings that were said, as sentences for the run's summary."""

    def __enter__(self) -> Self:
        # With FORCE_COLOR, rich mistakes a log file for a terminal, so check `isatty` too.
        if self._console.is_interactive and self._console.file.isatty():
            self._view = LiveView(self._console, self._status)
            if self._line_every_s is None:
                self._line_every_s = LINE_EVERY_S
        return self

    def __exit__(self, *exception: object) -> None:
        if self._unprinted:
            self._print_step(self._unprinted)
        view = self._view
        self._view = None
        if view:
            view.close()

    def log_to(self, path: Path) -> None:
        """From now on, this process's logging and warnings go to this file."""
        try:
            library_logs.send_to(path)
        except OSError as error:
            self.say(f"warning: can't write {path} ({error.strerror}), so libraries will log to the terminal.")

    def say(self, text: str, style: str | None = None) -> None:
        if text.startswith(WARNING):
            self._remember(text.removeprefix(WARNING))
        line = Text(text, style or "")
        if view := self._view:
            view.add(line)
        else:
            self._console.print(line)

    def step(self, record: StepRecord) -> None:
        self._status.step(record)
        if not self._every_step:
            return
        if record.eval or record.eval_reward_mean is not None:  # it is of the weights before this step
            self._evaluation(record.eval_reward_mean, {"step": record.step, **record.eval})
        self._unprinted = record
        too_soon = 0 <= record.time_s - self._printed_at_s < (self._line_every_s or 0)  # a recovery sets the time back
        if self._lines < FIRST_LINES or not too_soon:
            self._print_step(record)

    def decision(self, record: DecisionRecord) -> None:
        self._status.decision(record)
        check = record.check
        if check and check.measured_gain is not None and record.reason != "undo":
            self.say(_wrapped(f"  -- step {record.step}: {check.message}"), "dim")
        if change := describe_change(record):
            self.say(_wrapped(f"  >> step {record.step}: {change}"), "cyan")
        if record.warning:
            self.say(f"{WARNING}{record.warning}", "yellow")

    def _print_step(self, record: StepRecord) -> None:
        columns = [column for column in COLUMNS if record.has(column[0])]
        if self._lines % HEADER_EVERY_LINES == 0:
            self.say(" ".join(title.rjust(width) for _, title, width, _ in columns), "bold")
        self.say(" ".join(_cell(record, key, spec).rjust(width) for key, _, width, spec in columns))
        if record.has("groups") and record.has("batch_groups") and record.groups != record.batch_groups:
            self._explain_batch(record)
        self._lines += 1
        self._printed_at_s = record.time_s
        self._unprinted = None

    def _explain_batch(self, record: StepRecord) -> None:
        """Each of the two causes is given once."""
        is_larger = record.groups > record.batch_groups
        if is_larger not in self._explained_batches:
            self._explained_batches.add(is_larger)
            sizes = f"took {counted(record.groups, 'group')}, and batch_groups is {record.batch_groups}"
            cause = LARGER_BATCH if is_larger else SMALLER_BATCH
            self.say(_wrapped(f"  .. step {record.step} {sizes}: {cause}"), "dim")

    def _evaluation(self, reward: float | None, figures: dict[str, Any]) -> None:
        error = figures.get("reward_error")
        scores = ["no held-out reward" if reward is None else f"held-out reward {with_error(reward, error)}"]
        for name, value in figures.items():
            if value is not None and (name.endswith("/reward") or name.rpartition("/")[2].startswith("pass@")):
                scores.append(f"{name} {with_error(value, figures.get(f'{name}_error'))}")
        coverage = describe_coverage(figures)
        line = f"  == step {figures['step']}: {', '.join(scores)}" + (f" ({coverage})" if coverage else "")
        self.say(line, "yellow" if figures.get("partial") else "green")

    def _remember(self, warning: str) -> None:
        first_word, space, rest = warning.partition(" ")
        if first_word.isalpha() and first_word.islower():
            first_word = first_word.capitalize()
        sentence = f"{first_word}{space}{rest}"
        if not sentence.endswith("."):
            sentence += "."
        if sentence not in self.warnings and len(self.warnings) < MOST_WARNINGS:
            self.warnings.append(sentence)


def _wrapped(line: str) -> str:
    return textwrap.fill(line, WIDEST, subsequent_indent=" " * 5, break_on_hyphens=False)


def _cell(record: StepRecord, field: str, spec: str) -> str:
    value = getattr(record, field)
    if value is None:
        return "-"
    at_least = field == "noise_scale_groups" and record.noise_is_lower_bound
    return f"{'>' if at_least else ''}{value:{spec}}"
