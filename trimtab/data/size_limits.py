"""Size limits for inputs. Each limit is far above real use, and stops a wrong file from filling the machine."""

from dataclasses import dataclass
from typing import Any

from trimtab.errors import InputError

MIB = 2**20
GIB = 2**30

MAX_SETTINGS_BYTES = MIB
MAX_ROW_BYTES = 64 * MIB
MAX_COLUMNS = 10_000
MAX_DEPTH = 64


@dataclass(frozen=True)
class TableLimit:
    max_bytes: int
    max_rows: int

    def check(self, source: object, size_bytes: int = 0, rows: int = 0) -> None:
        if size_bytes > self.max_bytes:
            raise too_large(source, self.max_bytes)
        if rows > self.max_rows:
            raise InputError(f"{source} has more than {self.max_rows:,} rows, which is the limit")


PROMPT_DATA = TableLimit(32 * GIB, 50_000_000)  # for prompts, which are streamed one row at a time
WHOLE_TABLE = TableLimit(GIB, 2_000_000)  # for a table that is loaded whole: a latency table, or a run's records


def too_large(what: object, limit_bytes: int) -> InputError:
    return InputError(f"{what} is larger than {in_units(limit_bytes)}, which is the limit")


def too_deep(what: object) -> InputError:
    return InputError(f"{what} is nested more than {MAX_DEPTH} deep, which is the limit")


def in_units(size_bytes: int) -> str:
    return f"{size_bytes / GIB:.3g} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:.3g} MiB"


def check_columns(source: object, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{source} has more than {MAX_COLUMNS:,} columns, which is the limit")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for some in members for member in some if isinstance(member, dict | list)]
        if not level:
            return False
    return True
