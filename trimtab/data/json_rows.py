"""Streams the rows of a JSON file: one list of objects, or one object after another, over any number of lines.

The standard library parses each row, and this module only finds where the next one starts, as `json.load` would hold
a whole list in memory. Arrow and `datasets` turn 7 into 7.0 beside 7.5 and "2024-01-01" into a time, and refuse an
integer beyond 64 bits. Where a column has both numbers and text, Arrow refuses it, and `datasets` turns "007" into 7.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from trimtab.data.columns import Row
from trimtab.data.size_limits import MAX_DEPTH, MAX_ROW_BYTES, MIB, is_too_deep, too_deep, too_large
from trimtab.data.text import open_text
from trimtab.errors import InputError

CHUNK_CHARACTERS = MIB
LONGEST_LITERAL = 16
BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # concatenated files have a byte-order mark at each join
DECODER = json.JSONDecoder()


def json_rows(path: Path) -> Iterator[Row]:
    text = ""  # read, but not yet parsed
    line = 1  # where `text` starts
    in_list = False
    at_end = False
    with open_text(path) as file:
        while not at_end:
            chunk = file.read(_chunk_size(len(text)))
            at_end = not chunk
            text += chunk
            start = _skip_separators(text, 0)
            try:
                while start < len(text):
                    if text[start] == ("]" if in_list else "["):
                        in_list = not in_list
                        end = start + 1
                    else:
                        row, end = _parse_row(text, start)
                        yield row
                    start = _skip_separators(text, end)
            except json.JSONDecodeError as error:
                if at_end or not _may_be_cut_by_chunk(error):
                    raise _invalid(path, line, error) from None
            except RecursionError:
                line += text.count("\n", 0, start)
                raise too_deep(f"{path}: the row that starts on line {line}") from None
            line += text.count("\n", 0, start)
            text = text[start:]
            if len(text) > MAX_ROW_BYTES:
                raise too_large(f"{path}: the row that starts on line {line}", MAX_ROW_BYTES)
    if in_list:
        raise InputError(f"{path} is not valid JSON: its list is never closed, so it may have been cut short")


def _chunk_size(unparsed: int) -> int:
    """Doubling the text keeps the time spent on a long row linear in its length."""
    room = MAX_ROW_BYTES + 1 - unparsed
    return max(CHUNK_CHARACTERS, min(unparsed, room))


def _skip_separators(text: str, start: int) -> int:
    return BETWEEN_ROWS.match(text, start).end()  # type: ignore[union-attr]  # the pattern matches anywhere


def _may_be_cut_by_chunk(error: json.JSONDecodeError) -> bool:
    return error.pos > len(error.doc) - LONGEST_LITERAL or error.msg.startswith("Unterminated")


def _invalid(path: Path, first_line: int, error: json.JSONDecodeError) -> InputError:
    line = first_line + error.lineno - 1
    found = error.doc[error.pos : error.pos + 40].partition("\n")[0]
    place = repr(found) if found else "its end"
    return InputError(f"{path} is not valid JSON: line {line}, at {place}: {error.msg.removesuffix(' at')}")


def _parse_row(text: str, start: int) -> tuple[Row, int]:
    if text[start] != "{":
        raise json.JSONDecodeError("each row should be an object", text, start)
    try:
        row, end = DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise json.JSONDecodeError(str(error).partition(";")[0], text, start) from None
    brackets = text.count("{", start, end) + text.count("[", start, end)
    if brackets > MAX_DEPTH and is_too_deep(row):
        raise RecursionError
    return row, end
