"""Reads text in UTF-8, UTF-16, UTF-32 or Windows-1252, and turns every line end into a newline.

Statistical detectors such as charset_normalizer don't fit here. They judge a file by samples, and so read some valid
UTF-8 ("£5 and €3") and much Windows-1251 as Windows-1252, which would change the prompts without a warning.
"""

import codecs
import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from trimtab.errors import InputError
from trimtab.inputs.limits import MIB, WHOLE_TABLE, too_large

codecs.register_error("trimtab_nul", lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def read_text(path: Path, max_bytes: int = WHOLE_TABLE.max_bytes) -> str:
    with _opened(path) as file:
        # A pipe's size is known only by reading it.
        if path.stat().st_size > max_bytes or len(raw := file.read(max_bytes + 1)) > max_bytes:
            raise too_large(path, max_bytes)
    return _decoded(io.BytesIO(raw), path).read()


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a file that may not fit in memory, after checking that all of it is text."""
    with _opened(path) as file, _decoded(file, path) as text:
        yield text


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error


def _decoded(file: BinaryIO, path: Path) -> TextIO:
    # Bytes that can't be decoded come out as NULs, which no text contains, so one search finds both faults.
    text, line = io.TextIOWrapper(file, json.detect_encoding(file.read(4)), "trimtab_nul"), 1
    text.seek(0)
    while (chunk := text.read(MIB)) and "\0" not in chunk:
        line += chunk.count("\n")
    text.seek(0)
    if not chunk:
        return text
    if text.encoding == "utf-8" and _is_windows_1252(file):
        file.seek(0)
        return io.TextIOWrapper(text.detach(), "cp1252")
    line += chunk.count("\n", 0, chunk.index("\0"))
    raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252 (see line {line}); save it as UTF-8")


def _is_windows_1252(file: BinaryIO) -> bool:
    """Tells Windows-1252 from damaged UTF-8, and from other alphabets, which look like whole words of accents."""
    in_long_runs = accents = 0
    while block := file.read(MIB) + file.readline(MIB):
        if "\0" in block.decode("cp1252", "trimtab_nul") or not block.decode("utf-8", "ignore").isascii():
            return False
        runs = [len(run) for run in re.findall(rb"[\xc0-\xff]+", block)]
        in_long_runs, accents = in_long_runs + sum(run for run in runs if run > 2), accents + sum(runs)
    return in_long_runs <= accents / 2
