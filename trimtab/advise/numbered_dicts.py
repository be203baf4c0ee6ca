"""Collects the rows of a framework that prints a step's number, and then a dict of its metrics."""

import re
from collections.abc import Mapping

from trimtab.advise.advice import Hints, Report
from trimtab.advise.coverage import unread_lines, unread_steps
from trimtab.advise.diagnosis import diagnose
from trimtab.advise.dicts import Dicts
from trimtab.advise.fields import Values, picked
from trimtab.advise.importers import Importer
from trimtab.advise.timings import UNKNOWN_MODE, Mode, Run, Step


class NumberedDicts(Importer):
    name: str
    lead: re.Pattern[str]
    """Matches the text before a dict, with the step's number as its group."""
    markers: tuple[str, ...]
    """A dict is read if it has one of these keys."""
    needed: tuple[str, ...]
    kept: tuple[str, ...]
    settings: Mapping[str, tuple[str, ...]]
    untimed: str
    """A sentence on what the framework has no timer for."""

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

    def diagnosed(self, steps: list[Step], overlapped: bool, hints: Hints) -> Report | None:
        """`overlapped` says whether the log itself shows that the samplers worked ahead."""
        mode: Mode | None = "synchronous" if hints.samplers == 0 else None
        if overlapped or hints.samplers:
            mode = "asynchronous"
        unknown = [self.untimed] if mode else [self.untimed, UNKNOWN_MODE]
        warnings = unread_steps(self._whole(), self._rows, self._repeated) + unread_lines(self._dicts.cut)
        run = Run(self.name.lower(), steps, mode, self.settings, hints.trainers, hints.samplers, unknown, warnings)
        return diagnose(run, hints)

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
