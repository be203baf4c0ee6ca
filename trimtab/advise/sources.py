"""The inputs that `trimtab advise` can watch: one log file, one exported table, or several vLLM servers."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trimtab.advise.advice import Hints, Report
from trimtab.advise.engines.endpoint import Endpoint
from trimtab.advise.engines.history import History
from trimtab.advise.engines.load import diagnose_engines
from trimtab.advise.engines.scrape import Scrape
from trimtab.advise.fields import amounts, json_object
from trimtab.advise.importers import Importers
from trimtab.advise.lines import LogFile
from trimtab.advise.wandb_csv import history_rows
from trimtab.errors import InputError

MAX_SCRAPES_AT_ONCE = 32


class Source(ABC):
    default_watch_s = 0.0
    """How long to watch if the command line doesn't say."""
    report_every_s = 0.0
    """The least time between two reports under `--follow`."""

    @abstractmethod
    def poll(self) -> bool:
        """Reads what is new, and says whether there was anything."""

    @abstractmethod
    def report(self) -> Report | None:
        """The report on what has been read, or None if that is too little."""

    @abstractmethod
    def finish(self) -> Report:
        """The last report. Raises `InputError` if there is none to give."""


class Log(Source):
    def __init__(self, path: Path, hints: Hints) -> None:
        self._path = path
        self._file = LogFile(path)
        self._importers = Importers(hints)
        self._blank = True

    def poll(self) -> bool:
        grew = self._read_new_lines()
        if self._file.was_replaced():
            self._file.close()
            self._file = LogFile(self._path)  # the steps already read are kept, unless the new log repeats them
            grew |= self._read_new_lines()
        return grew

    def report(self) -> Report | None:
        return self._importers.report(sorted(self._file.warnings))

    def finish(self) -> Report:
        self._feed(self._file.unfinished_line())
        self._file.close()
        if report := self.report():
            return report
        if damage := self._file.damage:
            raise InputError(f"{self._importers.refusal(self._path, blank=False)}\n{damage}")
        raise self._importers.refusal(self._path, self._blank)

    def _read_new_lines(self) -> bool:
        grew = False
        for line in self._file.new_lines():
            self._feed(line)
            grew = True
        return grew

    def _feed(self, line: str) -> None:
        self._blank = self._blank and not line.strip()
        row = amounts(json_object(line)) if '"_step"' in line else {}
        if "_step" in row:  # Weights & Biases' JSON history
            self._importers.add_row(int(row["_step"]), row)
        else:
            self._importers.feed(line)


class Export(Source):
    """A CSV export from Weights & Biases. It is read once, as it doesn't grow."""

    def __init__(self, path: Path, hints: Hints) -> None:
        self._path = path
        self._importers = Importers(hints)
        for number, row in history_rows(path):
            self._importers.add_row(number, row)
        self._new = True

    def poll(self) -> bool:
        new = self._new
        self._new = False
        return new

    def report(self) -> Report | None:
        return self._importers.report([])

    def finish(self) -> Report:
        if report := self.report():
            return report
        raise self._importers.refusal(self._path, blank=not self._path.stat().st_size)


class Servers(Source):
    default_watch_s = 20.0
    report_every_s = 10.0  # their figures change at every scrape

    def __init__(self, urls: list[str]) -> None:
        endpoints = {endpoint.url: endpoint for endpoint in map(Endpoint, urls)}
        self._endpoints = list(endpoints.values())
        self._history = History()
        self._failures: dict[str, list[str]] = {}
        self._rounds = 0

    def poll(self) -> bool:
        """Scrapes every server once. A server may be restarting, so this fails only if none has ever answered."""
        with ThreadPoolExecutor(MAX_SCRAPES_AT_ONCE) as pool:
            outcomes = list(pool.map(_try_scrape, self._endpoints))
        self._rounds += 1
        for endpoint, outcome in zip(self._endpoints, outcomes, strict=True):
            if isinstance(outcome, Scrape):
                self._history.add(endpoint.url, outcome)
            else:
                self._failures.setdefault(endpoint.url, []).append(outcome)
        if not self._history.engines:
            raise InputError("; ".join(errors[-1] for errors in self._failures.values()))
        return True

    def report(self) -> Report:
        missed = [
            f"The load in {len(errors)} of {self._rounds} scrapes: {errors[-1]}." for errors in self._failures.values()
        ]
        return diagnose_engines(self._history, missed)

    def finish(self) -> Report:
        if not self._history.engines:
            raise InputError("stopped before any server had answered")
        return self.report()


def _try_scrape(endpoint: Endpoint) -> Scrape | str:
    try:
        return endpoint.scrape()
    except InputError as error:
        return str(error)
