"""Reads the files of a run's folder as plain JSON. They may be missing, torn by a crash, or still growing."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trimtab.data.size_limits import WHOLE_TABLE
from trimtab.data.text import read_text
from trimtab.errors import InputError
from trimtab.records.lock import is_locked

FORMAT_VERSION = 1
FORK = "fork.json"
"""In a fork's folder, this has the `run` and the `step` that it came from."""

Loads = Callable[[bytes], Any]


def summary_of_ended_run(path: Path) -> dict[str, Any]:
    """Refuses a folder that is not that of a run that has ended. If a crash tore or lost the summary, it is empty."""
    if not (path / "steps.jsonl").is_file():
        raise InputError(f"{path} is not the folder of a run: it has no steps.jsonl")
    if not (path / "summary.json").is_file() and is_locked(path):
        raise InputError(f"{path} is not the folder of a run that has ended: it is still going")
    summary = read_summary(path)
    if summary and summary.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {summary.get('format_version')!r}; upgrade Trimtab to read it")
    return summary


def read_summary(path: Path) -> dict[str, Any]:
    """Returns a run's summary, or nothing if it is missing or torn."""
    try:
        return dict(json.loads(read_text(path / "summary.json")))
    except (InputError, ValueError, TypeError, RecursionError):
        return {}


def iter_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the records of a file of any size, which may be missing or still growing. A torn last line is left out."""
    return (record for _, record in numbered_records(path))


def numbered_records(path: Path, loads: Loads = json.loads) -> Iterator[tuple[int, dict[str, Any]]]:
    """As `iter_records`, with the number of each record's line."""
    torn: InputError | None = None
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                if torn:
                    raise torn
                if (record := parse_record(line, loads)) is not None:
                    yield number, record
                elif line.endswith(b"\n"):
                    torn = InputError(f"can't read {path}: line {number} is not a JSON object")
                else:
                    return  # the rest of this line may be written before the next read
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"can't read {path}: {error}") from error


def read_records(path: Path) -> list[dict[str, Any]]:
    """Reads a whole record file into memory. For the steps of a long run, use `iter_steps`."""
    if path.exists():
        WHOLE_TABLE.check(path, size_bytes=path.stat().st_size)
    return list(iter_records(path))


def parse_record(line: bytes, loads: Loads = json.loads) -> dict[str, Any] | None:
    try:
        record = loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
