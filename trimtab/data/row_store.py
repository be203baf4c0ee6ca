"""Stores rows in an unnamed temporary file, and reads them back by number.

Each row takes 8 bytes of memory, whatever its size. Editing the user's file doesn't affect a run that has started.
An Arrow table would give each column one type, so it couldn't hold the answers 7 and "007" side by side.
"""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from typing import IO

from trimtab.data.columns import Row
from trimtab.data.size_limits import MAX_ROW_BYTES, MIB, PROMPT_DATA, too_large
from trimtab.errors import InputError


class RowStore:
    def __init__(self, rows: Iterable[Row], source: str) -> None:
        self._ends = array("q", [0])
        try:
            with tempfile.TemporaryFile(buffering=MIB) as file:
                self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
                self._write(rows, file, source)
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"can't keep a copy of {source} in {folder}: {error.strerror}; set TMPDIR") from error

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> Row:
        if not 0 <= row < len(self):
            raise IndexError(f"there is no row {row}")
        start = self._ends[row]
        end = self._ends[row + 1]
        return pickle.loads(os.pread(self._descriptor, end - start, start))  # safe: only _write() writes here

    def _write(self, rows: Iterable[Row], file: IO[bytes], source: str) -> None:
        end = 0
        for number, row in enumerate(rows):
            size = file.write(pickle.dumps(row))
            if size > MAX_ROW_BYTES:
                raise too_large(f"{source}: row {number} (counting from 0)", MAX_ROW_BYTES)
            end += size
            PROMPT_DATA.check(source, end, number + 1)
            self._ends.append(end)
