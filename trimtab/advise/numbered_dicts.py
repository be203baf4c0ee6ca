"""Collects the rows of a framework that prints a step's number, and then a dict of its metrics."""

import re

from trimtab.advise.coverage import unread_lines, unread_steps
from trimtab.advise.dicts import Dicts
from trimtab.advise.fields import Values, picked
from trimtab.advise.importers import Importer


class NumberedDicts(Importer):
    name: str
    lead: re.Pattern[str]
    """Matches the text before a dict, with the step's number as its group."""
    markers: tuple[str, ...]
    """A dict is read if it has one of these keys."""
    needed: tuple[str, ...]
    kept: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__()
        self._dicts = Dicts(*self.markers)
        self._rows: dict[int, Values] = {}
        self._repeated: set[int] = set()

    def feed(self, line: str) -> None:
        for lead, row in self._dicts.feed(line):
            if match := self.lead.search(lead):
                self._keep(int(match[1]), row)

    def add_row(self, number: int, row: Values) -> None:
        if self.markers[0] in row:
            self._keep(number, row)

    def whole_rows(self) -> list[Values]:
        return [self._rows[number] for number in self._whole()]

    def warnings(self) -> list[str]:
        return unread_steps(self._whole(), self._rows, self._repeated) + unread_lines(self._dicts.cut)

    def shortfall(self) -> str | None:
        needed = ", ".join(self.needed)
        return f"It is a log of {self.name}, but no step has all of {needed}." if self._rows else None

    def _keep(self, number: int, row: Values) -> None:
        self.curves.add(number, row)
        known = self._rows.setdefault(number, {})
        values = picked(row, *self.needed, *self.kept)
        if any(known.get(key, value) != value for key, value in values.items()):
            self._repeated.add(number)
        known.update(values)

    def _whole(self) -> list[int]:
        return sorted(number for number, row in self._rows.items() if row.keys() >= set(self.needed))
