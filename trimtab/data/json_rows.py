"""Streams the rows of a JSON file: one list of objects, or one object after another, over any number of lines.

The standard library parses each row, because the streaming libraries change values. Arrow gives a column one type, so
7 becomes 7.0, and ijson refuses NaN and long integers.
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
    text, line, in_list, ended = "", 1, False, False  # `text` is not yet parsed, and starts on `line`
    with open_text(path) as file:
        while not ended:
            # Doubling the text keeps the time spent on a long row linear in its length.
            more = file.read(max(CHUNK_CHARACTERS, min(len(text), MAX_ROW_BYTES + 1 - len(text))))
            text, start, ended = text + more, 0, not more
            try:
                while (start := BETWEEN_ROWS.match(text, start).end()) < len(text):  # type: ignore[union-attr]
                    if text[start] == ("]" if in_list else "["):
                        in_list, start = not in_list, start + 1
                    else:
                        row, start = _parse_row(text, start)
                        yield row
            except json.JSONDecodeError as error:
                cut_by_chunk = error.pos > len(text) - LONGEST_LITERAL or error.msg.startswith("Unterminated")
                if ended or not cut_by_chunk:
                    found = text[error.pos : error.pos + 40].partition("\n")[0]
                    where = f"line {line + error.lineno - 1}, at {repr(found) if found else 'its end'}"
                    raise InputError(f"{path} is not valid JSON: {where}: {error.msg.removesuffix(' at')}") from None
            except RecursionError:
                line += text.count("\n", 0, start)
                raise too_deep(f"{path}: the row that starts on line {line}") from None
            text, line = text[start:], line + text.count("\n", 0, start)
            if len(text) > MAX_ROW_BYTES:
                raise too_large(f"{path}: the row that starts on line {line}", MAX_ROW_BYTES)
    if in_list:
        raise InputError(f"{path} is not valid JSON: its list is never closed, so it may have been cut short")


def _parse_row(text: str, start: int) -> tuple[Row, int]:
    if text[start] != "{":
        raise json.JSONDecodeError("each row should be an object", text, start)
    try:
        row, end = DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise json.JSONDecodeError(str(error).partition(";")[0], text, start) from None
    if text.count("{", start, end) + text.count("[", start, end) > MAX_DEPTH and is_too_deep(row):
        raise RecursionError
    return row, end
