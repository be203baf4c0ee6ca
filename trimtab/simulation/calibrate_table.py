"""Fits a decode latency curve to a table of measurements."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from controller.model.fitting import Array
from controller.model.latency import fit_latency
from trimtab.errors import InputError
from trimtab.inputs.columns import Row, find_column, require_column
from trimtab.inputs.tables import read_rows
from trimtab.profile import CurveFile, Decode


def curve_of_table(path: Path, batch: str, latency: str, kv: str | None) -> tuple[CurveFile, dict[str, Any]]:
    rows = read_rows(path)
    columns = list({name: None for row in rows for name in row})
    kv_column = require_column(columns, kv, path) if kv else find_column(columns, ["kv_tokens"])
    sequences = _numbers(rows, require_column(columns, batch, path), path)
    latency_ms = _numbers(rows, require_column(columns, latency, path), path, positive=True)
    kv_tokens = _numbers(rows, kv_column, path) if kv_column else np.zeros(len(rows))
    curve = fit_latency(sequences, kv_tokens, latency_ms / 1e3)
    fitted_ms, notes = 1e3 * curve(sequences, kv_tokens), []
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
    cells = [str(row.get(column, "")).strip() for row in rows]
    # The comma in "1,234" separates thousands, unless another cell of the column clearly has a decimal comma.
    decimal_comma = any("," in cell and not re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in cells)
    unclear = next((cell for cell in cells if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)), None)
    if positive and unclear and not decimal_comma and not any("." in cell for cell in cells):
        raise InputError(
            f"{path}: the comma of {unclear!r} in {column!r} could mark decimals or thousands; use a decimal point"
        )
    values = []
    for number, cell in enumerate(cells, 1):
        try:
            value = float(re.sub(r"\s", "", cell).replace(",", "." if decimal_comma else ""))
        except ValueError:
            value = math.nan
        if not (1e-9 if positive else 0) <= value < 1e12:
            wanted = "a number above 0" if positive else "a number, 0 or more"
            raise InputError(f"{path}: data row {number} has {cell!r} in {column!r}, but it should be {wanted}")
        values.append(value)
    return np.array(values)
