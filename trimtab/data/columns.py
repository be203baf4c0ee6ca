"""Finds columns and reads their cells. A name's case, spaces and punctuation don't count, and a dot nests."""

import ast
import contextlib
import difflib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trimtab.errors import InputError

LISTED_COLUMNS = 30
NAMED_DEPTH = 8

Row = dict[str, Any]
Keys = tuple[str, ...]


def find_column(columns: Sequence[str], names: Iterable[str]) -> str | None:
    """Returns the column for the first of `names` that has one. An exact match is preferred to a loose one."""
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if _loose(column) == _loose(name):
                return column
    return None


def require_column(columns: Sequence[str], name: str, source: object) -> str:
    if column := find_column(columns, [name]):
        return column
    nearest = difflib.get_close_matches(name, columns, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    raise InputError(f"{source} has no column {name!r}{hint}; its columns are {listed(columns)}")


def listed(columns: Sequence[str]) -> str:
    more = f" and {len(columns) - LISTED_COLUMNS:,} more" if len(columns) > LISTED_COLUMNS else ""
    return ", ".join(repr(name[:60]) for name in columns[:LISTED_COLUMNS]) + more


def dotted_columns(rows: Iterable[Row]) -> dict[str, Keys]:
    """Maps each column's and nested field's dotted name to its keys. If the two share a name, the column wins."""
    columns: dict[str, Keys] = {}
    fields = dict.fromkeys(keys for row in rows for keys in _fields(row, ()))
    for keys in sorted(fields, key=len):
        columns.setdefault(".".join(keys), keys)
    return columns


def cell(row: Row, keys: Keys) -> Any:
    value: Any = row
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_null(value: Any) -> bool:
    """Says whether a cell is None or NaN, which pandas writes for an empty cell."""
    return value is None or value != value


def parsed_cell(text: str, allow_python: bool = True) -> Any:
    """A CSV cell gives a list or a dict as JSON or as a Python literal. Other text is returned stripped."""
    parsers = (json.loads, ast.literal_eval) if allow_python else (json.loads,)
    for parse in parsers:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text.strip()


def _fields(row: Row, above: Keys) -> Iterator[Keys]:
    for key, value in row.items():
        yield (*above, key)
        if isinstance(value, dict) and len(above) < NAMED_DEPTH:
            yield from _fields(value, (*above, key))


def _loose(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())
