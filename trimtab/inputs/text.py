"""Reads text files in the encoding that chardet detects, and turns every line end into a newline."""

import contextlib
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import chardet

from trimtab.errors import InputError
from trimtab.inputs.limits import MIB, WHOLE_TABLE, too_large

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
READABLE = ["ascii", *UNICODE, "cp1252"]
REFUSED_IN_DATA = ["cp1251"]
"""Prompts in another alphabet resemble this code page more than Windows-1252, as which they would be garbled."""


def read_text(path: Path, max_bytes: int = WHOLE_TABLE.max_bytes) -> str:
    with _opened(path) as file:
        # A pipe's size is known only by reading it.
        if path.stat().st_size > max_bytes or len(raw := file.read(max_bytes + 1)) > max_bytes:
            raise too_large(path, max_bytes)
        return io.TextIOWrapper(io.BytesIO(raw), _encoding(raw, READABLE, path)).read()


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a data file that may not fit in memory. Its first block beyond ASCII stands for all of it."""
    with _opened(path) as file:
        sample = file.read(MIB)
        while sample.isascii() and (block := file.read(MIB)):
            sample = sample[-1024:] + block
        encoding = _encoding(sample + file.read(4), READABLE + REFUSED_IN_DATA, path)  # complete the last character
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            yield text


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end + 30]
        raise InputError(f"{path} is not text in {error.encoding} near {near!r}; save it as UTF-8") from None


def _encoding(raw: bytes, candidates: list[str], path: Path) -> str:
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=candidates, compat_names=False)["encoding"]
    if encoding is None or encoding not in READABLE:
        raise InputError(f"{path} doesn't look like text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    if encoding == "cp1252":
        warning = "warning: %s is not valid UTF-8, so it is read as Windows-1252; check that its accents look right"
        logging.getLogger(__name__).warning(warning, path)
    return encoding
