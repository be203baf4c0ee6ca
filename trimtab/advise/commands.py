"""Implements `trimtab advise`: opens the log or the servers, watches them, and returns the report."""

import math
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab.advise import words
from trimtab.advise.advice import Hints
from trimtab.advise.sources import Export, Log, Servers, Source
from trimtab.errors import InputError

WITHOUT_SCHEME = re.compile(r"[^/]*:.*@|[\w.-]+:\d+(/|$)")


def advise(
    names: list[str], hints: Hints, follow: bool, seconds: float | None, interval_s: float, show: Callable[[str], None]
) -> dict[str, Any]:
    """Returns the final report. With `follow`, `show` also receives updates along the way."""
    if math.isnan(interval_s) or math.isnan(seconds or 0):
        raise InputError("--seconds and --interval should be numbers")
    source = _open(names, hints)
    if seconds is None:
        seconds = math.inf if follow else source.default_watch_s
    if not seconds:
        source.poll()
        return source.finish().as_result()
    span = "" if math.isinf(seconds) else f" for {seconds:g} s"
    print(f"Watching{span}. Ctrl-C stops and reports.", file=sys.stderr)
    updates = _Updates(show, source.report_every_s) if follow else None
    with suppress(KeyboardInterrupt):
        _watch(source, seconds, interval_s, updates)
    return source.finish().as_result()


def _open(names: list[str], hints: Hints) -> Source:
    if all(map(_is_url, names)):
        return Servers(names)
    if len(names) > 1:
        raise InputError("give one log, or one or more URLs; join the parts of one run's log with `cat`")
    path = Path(names[0])
    if path.suffix.lower() in (".csv", ".tsv"):
        return Export(path, hints)
    if (path / "steps.jsonl").is_file():
        return Log(path / "steps.jsonl", hints)
    return Log(path, hints)


def _is_url(name: str) -> bool:
    """An address without its scheme counts too, so that its password never appears in an error about a file."""
    return "://" in name or (bool(WITHOUT_SCHEME.match(name)) and not Path(name).exists())


class _Updates:
    """Shows the whole report when its verdict changes, and one line when only its figures do."""

    def __init__(self, show: Callable[[str], None], every_s: float) -> None:
        self._show = show
        self._every_s = every_s
        self._due = 0.0
        self._verdict: object = None
        self._line = ""

    def consider(self, source: Source) -> None:
        if time.monotonic() < self._due:
            return
        report = source.report()
        if report is None:
            return
        self._due = time.monotonic() + self._every_s
        result = report.as_result()
        verdict = report.bottleneck, [advice.code for advice in report.advice]
        line = words.one_line(result)
        if verdict != self._verdict:
            self._show(words.report(result) + "\n")
        elif line != self._line:
            self._show(line)
        self._verdict = verdict
        self._line = line


def _watch(source: Source, seconds: float, interval_s: float, updates: _Updates | None) -> None:
    end = time.monotonic() + seconds
    while True:
        if source.poll() and updates:
            updates.consider(source)
        if (left_s := end - time.monotonic()) <= 0:
            return
        time.sleep(min(interval_s, left_s))
