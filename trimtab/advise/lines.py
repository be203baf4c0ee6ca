"""Streams the lines of a log, which may be gzipped, and still being written.

A log holds whatever a job's processes printed, so a line that isn't text is named and left out, and the rest is read.
"""

import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trimtab.data.text import DAMAGE, MARK_DAMAGE, decoded
from trimtab.errors import InputError

MAX_LINE_CHARACTERS = 4 << 20
GZIP_MAGIC = b"\x1f\x8b"
COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class LogFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._unfinished = ""
        self._text: TextIO | None = None
        self._finished_lines = 0
        self.warnings: set[str] = set()
        self.damage: str | None = None
        """A sentence that names the first line that isn't text. It is one of the warnings too."""
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}") from error

    def new_lines(self) -> Iterator[str]:
        """Yields the lines finished since the last call. A progress bar's carriage return also ends a line."""
        try:
            if self._text is None:
                self._text = self._start()
            while self._text and (part := self._text.readline(MAX_LINE_CHARACTERS)):
                self._extend_line(part)
                if part.endswith("\n"):
                    line = self.unfinished_line()
                    self._unfinished = ""
                    self._finished_lines += 1
                    if line:
                        yield line
        except EOFError:
            self.warnings.add("The gzip file is cut short, so the end of the log was not read.")
        except (OSError, zlib.error) as error:
            raise InputError(f"can't read {self._path}: {error}") from error

    def all_lines(self) -> Iterator[str]:
        """Yields the rest of a log that has ended, whose last line may have no newline."""
        yield from self.new_lines()
        yield self.unfinished_line()

    def unfinished_line(self) -> str:
        if DAMAGE in self._unfinished or "\0" in self._unfinished:
            self.damage = self.damage or (
                f"Line {self._finished_lines + 1} is not valid text, so it and any others like it were not read; "
                "save the log as UTF-8."
            )
            self.warnings.add(self.damage)
            return ""
        return COLOUR_CODE.sub("", self._unfinished).replace("\ufeff", "").replace("\xa0", " ").removesuffix("\n")

    def was_replaced(self) -> bool:
        """Says whether the log has been rotated, or overwritten by a job that restarted."""
        try:
            now = self._path.stat()
        except OSError:
            return False  # the log was moved away, and the new one isn't there yet
        if not os.path.samestat(now, os.fstat(self._file.fileno())):
            return True
        return self._file.seekable() and now.st_size < self._file.tell()

    def close(self) -> None:
        self._file.close()

    def _extend_line(self, part: str) -> None:
        # A log that was emptied under its writer starts with a run of NULs.
        self._unfinished = (self._unfinished + part).lstrip("\0")
        if len(self._unfinished) > MAX_LINE_CHARACTERS:
            self._unfinished = self._unfinished[-MAX_LINE_CHARACTERS:]
            self.warnings.add(f"Only the last {MAX_LINE_CHARACTERS:,} characters of a longer line were read.")

    def _start(self) -> TextIO | None:
        """Returns None while the log is empty, since its first bytes say how to read it."""
        if not (start := self._file.peek(2)):
            return None
        stream = gzip.GzipFile(fileobj=self._file) if start.startswith(GZIP_MAGIC) else self._file
        return decoded(stream, MARK_DAMAGE)
