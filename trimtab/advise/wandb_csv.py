"""Reads one run's history from a CSV file that Weights & Biases exported, from a chart or through its API."""

import re
from collections.abc import Iterator
from pathlib import Path

from trimtab.advise.fields import Values, amounts, first
from trimtab.data.columns import Row
from trimtab.data.size_limits import WHOLE_TABLE
from trimtab.data.tables import stream_rows
from trimtab.errors import InputError

STEP_KEYS = ("Step", "_step", "step", "training/global_step", "train/global_step", "rollout/step", "global_step")
TIMER = re.compile(r"(train/)?(timing(_s|\(s\))?/|time/|timeperf/|perf/|profiling/|step_time)")
NO_VALUE = {"", "-", "na", "n/a", "#n/a", "null", "none", "undefined"}
RUN_TABLE = {"State", "Runtime", "Created"}
"""Beside `Name`, these columns mark the table of runs, in which each row sums up a whole run."""
CLEAR_COMMA = re.compile(r"0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+")
"""A number whose comma can't mark thousands."""


def history_rows(path: Path) -> Iterator[tuple[int, Values]]:
    """Yields each row's step and its numbers, under the keys that the framework logged."""
    columns, decimal_comma = _survey(path)
    keys = _logged_keys(columns, path)
    for index, row in enumerate(stream_rows(path, WHOLE_TABLE), 1):
        values = _numbers(row, keys, decimal_comma, f"{path}: data row {index}")
        if (step := first(values, *STEP_KEYS)) is not None:
            yield int(step), values
        elif any(map(TIMER.match, values)):
            raise InputError(f"{path}: data row {index} has no step number, in a column such as 'Step' or '_step'")


def _numbers(row: Row, keys: dict[str, str], decimal_comma: bool, where: str) -> Values:
    """A cell that isn't a number is left out, unless it is a timer's."""
    numbers = {}
    for column, key in keys.items():
        cell = row.get(column, "").strip()
        try:
            numbers[key] = float(cell.replace(",", ".") if decimal_comma else cell)
        except ValueError:
            if TIMER.match(key) and cell.lower() not in NO_VALUE:
                found = f"{where} has {cell!r} in {column!r}"
                raise InputError(f"{found}; write a number with a decimal point and no thousands mark") from None
    return amounts(numbers)


def _survey(path: Path) -> tuple[list[str], bool]:
    """Returns the columns, and whether the timers are written with decimal commas."""
    columns: Row = {}
    has_comma = has_point = False
    for row in stream_rows(path, WHOLE_TABLE):
        columns |= row
        timers = [cell.strip() for column, cell in row.items() if TIMER.search(column)]
        has_comma = has_comma or any(map(CLEAR_COMMA.fullmatch, timers))
        has_point = has_point or any("." in cell for cell in timers)
    return list(columns), has_comma and not has_point


def _logged_keys(columns: list[str], path: Path) -> dict[str, str]:
    """The key that the framework logged, for each column that is read. A chart's headings are `RUN - KEY`."""
    if "Name" in columns and not RUN_TABLE.isdisjoint(columns):
        raise InputError(f"{path} is a table of runs, with no steps; export a chart of one run's timers instead")
    headings = {column: column.rpartition(" - ") for column in columns if not column.endswith(("__MIN", "__MAX"))}
    runs = sorted({run for run, _, key in headings.values() if run and TIMER.match(key)})
    if len(runs) > 1:
        names = ", ".join(map(repr, runs[:3]))
        raise InputError(f"{path} has the timers of {len(runs)} runs, such as {names}; export one run at a time")
    return {column: key for column, (run, _, key) in headings.items() if not run or run in runs}
