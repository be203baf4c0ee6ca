"""The inputs that `trimtab advise` can watch: one log file, one exported table, or several vLLM servers."""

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


class Log:
    def __init__(self, path: Path, hints: Hints) -> None:
        self._path, self._file, self._importers = path, LogFile(path), Importers(hints)
        self._blank = True

    def poll(self) -> bool:
        """Reads the log's new lines, and says whether there were any."""
        line = None
        for line in self._file.new_lines():
            self._feed(line)
        if self._file.was_replaced():
            self._file.close()
            self._file = LogFile(self._path)  # the steps already read are kept, unless the new log repeats them
            for line in self._file.new_lines():
                self._feed(line)
        return line is not None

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

    def _feed(self, line: str) -> None:
        self._blank = self._blank and not line.strip()
        if '"_step"' in line and "_step" in (row := amounts(json_object(line))):  # Weights & Biases' JSON history
            self._importers.add_row(int(row["_step"]), row)
        else:
            self._importers.feed(line)


class Export:
    """A CSV export from Weights & Biases. It is read once, as it doesn't grow."""

    def __init__(self, path: Path, hints: Hints) -> None:
        self._path, self._importers = path, Importers(hints)
        for number, row in history_rows(path):
            self._importers.add_row(number, row)
        self._new = True

    def poll(self) -> bool:
        new, self._new = self._new, False
        return new

    def report(self) -> Report | None:
        return self._importers.report([])

    def finish(self) -> Report:
        if report := self.report():
            return report
        raise self._importers.refusal(self._path, blank=not self._path.stat().st_size)


class Servers:
    def __init__(self, urls: list[str]) -> None:
        endpoints = {endpoint.url: endpoint for endpoint in map(Endpoint, urls)}
        self._endpoints, self._history = list(endpoints.values()), History()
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


Source = Log | Export | Servers


def _try_scrape(endpoint: Endpoint) -> Scrape | str:
    try:
        return endpoint.scrape()
    except InputError as error:
        return str(error)
