"""Streams the rows of a CSV or TSV file, as spreadsheets save it. Every cell stays text, exactly as typed.

The standard library parses the rows. Arrow refuses a short row, and lets an unclosed quote swallow the rest of the
file. pandas, and so `datasets`, reads `x,1,000` under two headings as `1` and `000`. None of them, nor `csv.Sniffer`,
finds the header below a title.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from trimtab.data.columns import Row
from trimtab.data.size_limits import MAX_ROW_BYTES, check_columns, too_large
from trimtab.data.text import open_text
from trimtab.errors import InputError

TITLE_ROWS = 20
SAMPLE_CHARACTERS = 100_000
SEP_LINE = re.compile(r'\A"?sep=(.)"?\n')  # Excel's way to name the delimiter
FENCE = ["```"]  # the last line of a table that was copied from Markdown


class Layout(NamedTuple):
    delimiter: str
    header_index: int
    padded: bool
    """Whether the header has a space after each delimiter. If so, the rows are assumed to have one too."""


def csv_rows(path: Path, usual_delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path) as file:
        layout = _layout(file.read(SAMPLE_CHARACTERS), usual_delimiter)
        file.seek(0)
        reader = csv.reader(_lines(file, path), delimiter=layout.delimiter, skipinitialspace=layout.padded, strict=True)
        try:
            yield from _rows(islice(reader, layout.header_index, None), path)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(f"{path}: the row that reaches line {reader.line_num}", MAX_ROW_BYTES) from None
            raise InputError(f"{path}, line {reader.line_num}: {error}; check its quotes") from None


def _rows(records: Iterator[list[str]], path: Path) -> Iterator[Row]:
    header = _header(next(records, []), path)
    for cells in records:
        if len(cells) > len(header) and any(cells[len(header) :]):
            raise csv.Error(f"{len(cells)} cells under {len(header)} headings")
        if _is_blank(cells) or cells == FENCE or _repeats(cells, header):
            continue
        row = dict(zip(header, cells, strict=False))
        row.pop("", None)
        yield row


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise too_large(f"{path}: line {number}", MAX_ROW_BYTES)
        if "\0" in line:
            raise InputError(f"{path}: line {number} has a NUL character, so the file is damaged")
        yield line


def _header(cells: list[str], path: Path) -> list[str]:
    check_columns(path, len(cells))
    header = [name.strip() for name in cells]
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(f"{path} has more than one column named {twice[0]!r}")
    return header


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Says whether a row repeats the header, as happens where files were concatenated."""
    return header[0] in cells[0] and [cell.strip().lstrip("\ufeff") for cell in cells] == header


def _layout(sample: str, usual_delimiter: str) -> Layout:
    declared = SEP_LINE.match(sample)
    delimiter = declared[1] if declared else _delimiter(sample, usual_delimiter)
    records = _records(sample, delimiter)
    index = _header_index(records)
    header = records[index] if index < len(records) else []
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    return Layout(delimiter, index, padded)


def _records(sample: str, delimiter: str) -> list[list[str]]:
    """Parses the start of the file. Excel's `sep=;` line becomes a blank row."""
    return list(csv.reader(io.StringIO(SEP_LINE.sub("\n", sample)), delimiter=delimiter))


def _width(cells: list[str]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _header_index(records: list[list[str]]) -> int:
    """Finds the header row, below any title or notes.

    A title fills only its first cell. Notes are narrower than the table, and start with "# " or end in a blank row.
    """
    widths = [_width(cells) for cells in records[:TITLE_ROWS]]
    for index in range(1, len(widths) - 1):
        after_blank = widths[index - 1] == 0
        after_comments = all(cells and cells[0].startswith("# ") for cells in records[:index])
        is_wider = min(widths[index : index + 2]) > max(*widths[:index], 1)
        if (after_blank or after_comments) and is_wider:
            return index
    first_filled = next((index for index, width in enumerate(widths) if width), len(widths))
    return next((index for index, width in enumerate(widths) if width > 1), first_filled)


def _delimiter(sample: str, usual: str) -> str:
    """Chooses a delimiter that makes most rows as wide as the header. Of several, the earliest header wins."""
    found = {}
    for candidate in dict.fromkeys(usual + ",;\t|"):
        records = _records(sample, candidate)
        start = _header_index(records)
        below = [cells for cells in records[start + 1 :] if any(cells)]
        if below and _width(records[start]) > 1:
            matching = sum(len(cells) == len(records[start]) for cells in below)
            if 2 * matching >= len(below):
                found[candidate] = start
    return min(found, key=found.__getitem__, default=usual)
