"""Collects the rows that a TRL trainer logs. Each row holds the means over `logging_steps` steps."""

from collections.abc import Iterable

from trimtab.advise.coverage import unread_lines, unread_steps, usual_stride
from trimtab.advise.dicts import Dicts
from trimtab.advise.fields import Values, first, picked
from trimtab.advise.importers import Importer
from trimtab.advise.learning import Curves


class TrlImporter(Importer):
    markers: tuple[str, ...]
    """A row is kept if it has one of these keys."""
    kept: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        self.curves = Curves(rewards="reward", entropy="entropy", grad_norm="grad_norm")
        self.rows: dict[int, Values] = {}
        self._dicts = Dicts(*self.markers)
        self._repeated: set[int] = set()
        self.numbered = True

    def feed(self, line: str) -> None:
        for _, row in self._dicts.feed(line):
            self.keep(row)

    def add_row(self, number: int, row: Values) -> None:
        self.keep({key.removeprefix("train/"): value for key, value in row.items()})

    def keep(self, row: Values, extra: Values | None = None) -> None:
        if row.keys().isdisjoint(self.markers):
            return
        step = first(row, "global_step", "step")  # the console's rows have no step number
        self.numbered = self.numbered and step is not None
        number = len(self.rows) + 1 if step is None else int(step)
        values = picked(row, *self.markers, *self.kept) | (extra or {})
        if self.rows.get(number, values) != values:
            self._repeated.add(number)
        self.rows[number] = values
        self.curves.add(number, row)

    def stride(self) -> int:
        """The number of steps that a row covers, as far as the rows' numbers show it."""
        return usual_stride(sorted(self.rows))

    def warnings(self, read: Iterable[int]) -> list[str]:
        return unread_steps(read, self.rows, self._repeated) + unread_lines(self._dicts.cut)
