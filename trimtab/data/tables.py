"""Reads a table of rows from JSON Lines, JSON, CSV, TSV or Parquet. Text cells stay exactly as typed."""

import difflib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from trimtab.data.columns import Row
from trimtab.data.csv_rows import csv_rows
from trimtab.data.json_rows import json_rows
from trimtab.data.parquet_rows import parquet_rows
from trimtab.data.size_limits import WHOLE_TABLE, TableLimit
from trimtab.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_rows(path: Path) -> list[Row]:
    rows = list(islice(stream_rows(path, WHOLE_TABLE), WHOLE_TABLE.max_rows + 1))
    WHOLE_TABLE.check(path, rows=len(rows))
    if not rows:
        raise InputError(f"{path} has no rows")
    return rows


def stream_rows(path: Path, limit: TableLimit, suffix: str | None = None) -> Iterator[Row]:
    """Streams a file's rows, after checking its size against `limit`. The caller must check the number of rows."""
    suffix = (suffix or path.suffix).lower()
    if not path.is_file():
        raise InputError(f"there is no file {path}{_nearest_file(path)}")
    if suffix not in SUFFIXES:
        raise InputError(f"can't tell the format of {path}; its name should end in one of {', '.join(SUFFIXES)}")
    limit.check(path, size_bytes=path.stat().st_size)
    if suffix == ".parquet":
        return parquet_rows(path, limit)
    if suffix in (".csv", ".tsv"):
        return csv_rows(path, "\t" if suffix == ".tsv" else ",")
    return json_rows(path)


def _nearest_file(path: Path) -> str:
    neighbours = [other.name for other in islice(path.parent.glob("*"), 1000) if other.name != path.name]
    nearest = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    return f" (did you mean {nearest[0]}?)" if nearest else ""
