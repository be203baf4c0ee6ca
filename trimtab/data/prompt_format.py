"""Builds a prompt from several columns, by `data.prompt_format`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from trimtab.data.columns import Keys, Row, cell, is_null, require_column
from trimtab.errors import InputError

FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class PromptFormat:
    """`{name}` stands for a column, and a doubled brace for a brace. Braces inside a cell are only text.

    An empty cell adds nothing.
    """

    def __init__(self, text: str, fields: Mapping[str, Keys], source: str) -> None:
        names = [name for name in FIELD.findall(text) if name]
        if not names:
            raise InputError("data.prompt_format names no column; write a column's name in braces, as in {question}")
        try:
            self.columns = {name: require_column(list(fields), name, source) for name in names}
        except InputError as error:
            raise InputError(f"data.prompt_format: {error}. To write a brace itself, double it") from None
        self._text = text
        self._keys = {name: fields[column] for name, column in self.columns.items()}

    def filled(self, row: Row) -> str | None:
        """Returns None if every one of the cells is blank."""
        cells = {name: _as_text(cell(row, keys)) for name, keys in self._keys.items()}
        if not any(text.strip() for text in cells.values()):
            return None
        return FIELD.sub(lambda field: cells[field[1]] if field[1] else field[0][0], self._text)


def _as_text(value: Any) -> str:
    if is_null(value):
        return ""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
