"""Remembers which prompts keep giving equal rewards, and so lets a run skip them for a while."""

from collections.abc import Iterable

LONGEST_REST = 8
"""No prompt is skipped for more turns in a row, so one that the model has become able to learn from is found again."""

Entry = tuple[int, int, int]
"""A row, how many of its latest groups in a row had equal rewards, and how many more of its turns it is skipped for."""


def rest_after(streak: int) -> int:
    """Two equal groups are often chance. Each further one makes it likelier that the next would be equal too."""
    return min(max(streak - 2, 0), LONGEST_REST)


class PromptHistory:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._rows = {row: (streak, rest) for row, streak, rest in entries}

    def add(self, row: int, equal: bool) -> None:
        streak, _ = self._rows.pop(row, (0, 0))
        if equal:
            self._rows[row] = streak + 1, rest_after(streak + 1)

    def skips(self, row: int) -> bool:
        """Whether to skip this turn of the row. A skipped turn counts toward its rest."""
        streak, rest = self._rows.get(row, (0, 0))
        if rest:
            self._rows[row] = streak, rest - 1
        return rest > 0

    def entries(self) -> tuple[Entry, ...]:
        return tuple((row, streak, rest) for row, (streak, rest) in self._rows.items())
