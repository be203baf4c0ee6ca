"""The log readers, one module for each framework. Every module in this folder must define a class `Reader`."""

import importlib
import pkgutil
from typing import Protocol

from trimtab.advise.advice import Hints, Report


class Importer(Protocol):
    formats: str
    """The formats that this importer reads, for the error message about an unknown file."""

    def feed(self, line: str) -> None:
        """Reads one line. Every importer gets every line, so it should reject other frameworks' lines quickly."""

    def report(self, hints: Hints) -> Report | None:
        """Reports on the lines so far, or returns None if it recognised none. More lines may follow."""


def new_importers() -> list[Importer]:
    return [importlib.import_module(f"{__name__}.{module.name}").Reader() for module in pkgutil.iter_modules(__path__)]
