"""The log formats that `advise` reads, one module or package each.

To add a format, add a module to this folder, starting from a copy of `prime_rl.py`. It is found by being here, so
nothing else changes. It defines `Reader`, a subclass of `Importer`, which does three things:

1. `feed` takes a step's timers from each line of a log, and `add_row` from each row of an export. The helpers for that
   are in `advise/fields.py` and `advise/dicts.py`.
2. `report` divides each step into the phases of a `Step` (`advise/timings.py`), and passes them as a `Run` to
   `diagnose`, which gives the verdict and the advice.
3. The `Run`'s `settings` give the framework's own names for each advice code of `advise/remedies.py`.

Add a sample log to `FORMATS` in `tests/trimtab/advise/test_logs.py`, which reads it as saved in a dozen ways.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path

from trimtab.advise.advice import Hints, Report
from trimtab.advise.fields import Values
from trimtab.advise.learning import Curves, in_words
from trimtab.errors import InputError

OTHER_FORMATS = ("a Weights & Biases export of one such run, named *.csv", "the URLs of live vLLM servers")


class Importer(ABC):
    formats: str
    """The formats that this importer reads, for the error message about an unknown file."""

    def __init__(self) -> None:
        self.curves = Curves()
        """An importer that knows its framework's keys for the reward replaces this, and adds each row to it."""

    @abstractmethod
    def feed(self, line: str) -> None:
        """Reads one line. Every importer gets every line, so it should reject other frameworks' lines quickly."""

    def add_row(self, number: int, row: Values) -> None:  # noqa: B027
        """Reads one row of a run's history in Weights & Biases. `number` is the row's step there."""

    @abstractmethod
    def report(self, hints: Hints) -> Report | None:
        """Reports on the input so far, or returns None if it holds too little. More may follow."""

    def shortfall(self) -> str | None:
        """If the input is this framework's but gives no report, sentences that name it and say what to give instead."""
        return None


class Importers:
    """Offers one input to every importer."""

    def __init__(self, hints: Hints) -> None:
        names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
        self._all: list[Importer] = [importlib.import_module(name).Reader() for name in names]
        self._hints = hints

    def feed(self, line: str) -> None:
        for importer in self._all:
            importer.feed(line)

    def add_row(self, number: int, row: Values) -> None:
        for importer in self._all:
            importer.add_row(number, row)

    def report(self, warnings: list[str]) -> Report | None:
        """The report with a verdict and the most steps, with `warnings` about the input added."""
        reports = {importer: report for importer in self._all if (report := importer.report(self._hints))}
        if not reports:
            return None
        reader, best = max(reports.items(), key=lambda item: (item[1].bottleneck is not None, item[1].steps))
        others = [each.framework for each in reports.values() if each.steps and each is not best]
        ignored = [f"The input also has steps of a {name} run, which were left out." for name in others]
        best = replace(best, warnings=warnings + best.warnings + ignored)
        if not best.steps:
            return best
        learning = reader.curves.verdict()
        findings = best.findings + ([in_words(learning)] if learning else [])
        return replace(best, findings=findings, details=best.details | {"learning": learning})

    def refusal(self, path: Path, blank: bool) -> InputError:
        """The error for an input that gave no report."""
        shortfalls = list(filter(None, (importer.shortfall() for importer in self._all)))
        if shortfalls:
            return InputError(" ".join([f"{path} has no step timings that can give a verdict.", *shortfalls]))
        cause = "is empty" if blank else "has no step timings or metrics that can be read"
        formats = [importer.formats for importer in self._all if importer.formats]
        return InputError("\n  - ".join([f"{path} {cause}. The known formats are:", *formats, *OTHER_FORMATS]))
