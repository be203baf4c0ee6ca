"""Reads a saved scrape of vLLM's `/metrics`, or several scrapes appended to one file."""

from trimtab.advise.advice import Hints, Report
from trimtab.advise.engines.history import History
from trimtab.advise.engines.load import diagnose_engines
from trimtab.advise.engines.scrape import Scrape, sample_on
from trimtab.advise.importers import Importer


class Reader(Importer):
    formats = "a saved scrape of vLLM's /metrics"

    def __init__(self) -> None:
        super().__init__()
        self._history = History()
        self._scrape = Scrape()

    def feed(self, line: str) -> None:
        if (sample := sample_on(line)) is None:
            return
        if sample in self._scrape:  # a repeated series means that the next scrape has begun
            self._history.add("", self._scrape)
            self._scrape = Scrape()
        self._scrape.add(sample)

    def report(self, hints: Hints) -> Report | None:
        history = self._history.copy()  # the last scrape may still grow
        history.add("", self._scrape)
        return diagnose_engines(history) if history.engines else None
