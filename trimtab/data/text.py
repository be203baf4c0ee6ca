"""Reads Unicode text files, and turns every line end into a newline. A code page is never guessed.

The standard library decodes. Its error gives an offset into one buffer, so this module adds the line's number.
"""

import codecs
import contextlib
import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trimtab.data.size_limits import MIB, WHOLE_TABLE, too_large
from trimtab.errors import InputError

DAMAGE = "\udcff"
"""Stands for bytes that aren't text, under the error handler `MARK_DAMAGE`. No valid file decodes to it."""
MARK_DAMAGE = "trimtab-mark-damage"
codecs.register_error(MARK_DAMAGE, lambda error: (DAMAGE, error.end))

SAVE_AS_UTF8 = 'save the file as UTF-8 (in Excel, as "CSV UTF-8")'


def decoded(file: io.BufferedReader | gzip.GzipFile, errors: str = "strict") -> TextIO:
    """The standard library's rule for JSON suits any text: it is UTF-8, unless it starts as UTF-16 or UTF-32 does."""
    start = file.peek(4)[:4]
    encoding = json.detect_encoding(start) if any(start) else "utf-8"  # a log emptied under its writer starts with NULs
    return io.TextIOWrapper(file, encoding, errors)


def read_text(path: Path, max_bytes: int = WHOLE_TABLE.max_bytes) -> str:
    with _opened(path) as file:
        if path.stat().st_size > max_bytes:
            raise too_large(path, max_bytes)
        raw = file.read(max_bytes + 1)
    if len(raw) > max_bytes:  # a pipe's size is known only by reading it
        raise too_large(path, max_bytes)
    with _as_text(io.BufferedReader(io.BytesIO(raw)), path) as text:
        return text.read()


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a data file that may not fit in memory."""
    with _opened(path) as file, _as_text(file, path) as text:
        yield text


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error


@contextlib.contextmanager
def _as_text(file: io.BufferedReader, path: Path) -> Iterator[TextIO]:
    with decoded(file) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 20]
            file.seek(0)
            with decoded(file, MARK_DAMAGE) as marked:
                where = f"line {_damaged_line(marked)} is not {error.encoding.upper()} text, near {near!r}"
            raise InputError(f"{path}: {where}; mend that line, or {SAVE_AS_UTF8}") from None


def _damaged_line(text: TextIO) -> int:
    line = 1
    while chunk := text.read(MIB):
        before, damage, _ = chunk.partition(DAMAGE)
        line += before.count("\n")
        if damage:
            break
    return line
