"""Recognises NeMo-RL's console log, whose timers aren't read yet."""

from trimtab.advise.advice import Hints, Report
from trimtab.advise.fields import Values
from trimtab.advise.importers import Importer


class Reader(Importer):
    formats = ""

    def __init__(self) -> None:
        super().__init__()
        self._found = False

    def feed(self, line: str) -> None:
        self._found = self._found or "Total step time: " in line

    def add_row(self, number: int, row: Values) -> None:
        self._found = self._found or "timing/train/total_step_time" in row

    def report(self, hints: Hints) -> Report | None:
        return None

    def shortfall(self) -> str | None:
        if not self._found:
            return None
        return (
            "It is a log of NeMo-RL, whose timers advise doesn't read. Each step's Timing block there has the share of "
            "each phase, and `trimtab advise` on the URLs of its vLLM servers shows their load."
        )
