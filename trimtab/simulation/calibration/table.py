"""Fits a decode latency curve to a table of measurements."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from controller.model.fitting import Array
from controller.model.latency import fit_latency
from trimtab.config.profile import CurveFile, Decode
from trimtab.data.columns import Row, find_column, require_column
from trimtab.data.tables import read_rows
from trimtab.errors import InputError

UNCLEAR = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
OTHER_MARK = {".": ",", ",": "."}


def curve_of_table(path: Path, batch: str, latency: str, kv: str | None) -> tuple[CurveFile, dict[str, Any]]:
    rows = read_rows(path)
    columns = list({name: None for row in rows for name in row})
    kv_column = require_column(columns, kv, path) if kv else find_column(columns, ["kv_tokens"])
    sequences = _numbers(rows, require_column(columns, batch, path), path)
    latency_ms = _numbers(rows, require_column(columns, latency, path), path, positive=True)
    kv_tokens = _numbers(rows, kv_column, path) if kv_column else np.zeros(len(rows))
    curve = fit_latency(sequences, kv_tokens, latency_ms / 1e3)
    fitted_ms = 1e3 * curve(sequences, kv_tokens)
    notes = []
    if len(set(sequences)) == 1:
        notes.append("the table has only one batch size, so the curve is valid only at that size")
    if not kv_column:
        notes.append("the table has no KV tokens, so the curve is valid only at the measured context length")
    decode = Decode.of(curve)
    return CurveFile(decode=decode), {
        "decode": decode.model_dump(),
        "fitted_ms": fitted_ms.tolist(),
        "median_error": float(np.median(np.abs(fitted_ms / latency_ms - 1))),
        "notes": notes,
    }


def _numbers(rows: list[Row], column: str, path: Path, positive: bool = False) -> Array:
    """Reads a column of counts, or with `positive` one of times."""
    cells = [_as_text(row.get(column, "")) for row in rows]
    others = [_as_text(value) for row in rows for name, value in row.items() if name != column]
    decimal_mark = _decimal_mark(cells) or _mark_of_unclear(cells, others, whole=not positive)
    if decimal_mark is None:
        unclear = next(cell for cell in cells if UNCLEAR.fullmatch(cell))
        raise InputError(
            f"{path}: the {'comma' if ',' in unclear else 'point'} of {unclear!r} in {column!r} could mark decimals or "
            "thousands; write the numbers with a decimal point and no thousands mark"
        )
    thousands_mark = OTHER_MARK[decimal_mark]
    values = []
    for number, cell in enumerate(cells, 1):
        try:
            value = float(re.sub(r"\s", "", _ungrouped(cell, thousands_mark)).replace(",", "."))
        except ValueError:
            value = math.nan
        if not (1e-9 if positive else 0) <= value < 1e12:
            wanted = "a number above 0" if positive else "a number, 0 or more"
            raise InputError(f"{path}: data row {number} has {cell!r} in {column!r}, but it should be {wanted}")
        values.append(value)
    return np.array(values)


def _as_text(value: Any) -> str:
    """A number from JSON or Parquet is never unclear, so it is written in a form that can't be."""
    return f"{value:.17e}" if isinstance(value, float) else str(value).strip()


def _ungrouped(cell: str, mark: str) -> str:
    grouped = re.fullmatch(rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{OTHER_MARK[mark]}]\d*)?", cell)
    return cell.replace(mark, "") if grouped else cell


def _decimal_mark(cells: list[str]) -> str | None:
    """Returns the decimal mark, if some cell can be read in only one way, such as 7,5 or 1.200.000."""
    for cell in cells:
        number = re.fullmatch(r"[\d\s.,]*([.,])\d+([eE][+-]?\d+)?", cell)
        if not number or UNCLEAR.fullmatch(cell):
            continue
        last_mark = number[1]
        if cell.count(last_mark) == 1:
            return last_mark
        if _ungrouped(cell, last_mark) != cell:  # a version or a date shows nothing
            return OTHER_MARK[last_mark]
    return None


def _mark_of_unclear(cells: list[str], others: list[str], whole: bool) -> str | None:
    """Decides what 12.000 or 12,000 means from the table's other columns. Returns None if it stays unclear."""
    marks = {cell[-4] for cell in cells if UNCLEAR.fullmatch(cell)}
    if not marks:
        return "."
    if len(marks) > 1:
        return None
    elsewhere = _decimal_mark(others)
    # A point in a time and a comma in a count are read the English way, unless the table has decimal commas.
    english_mark = "," if whole else "."
    if marks == {english_mark}:
        return None if elsewhere == "," else "."
    return elsewhere
