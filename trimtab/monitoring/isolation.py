"""Keeps a monitor's errors and delays from affecting training."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Any, Protocol

from trimtab.records.decision_record import DecisionRecord
from trimtab.records.record import Record
from trimtab.records.step_record import StepRecord

BACKLOG_RECORDS = 2000
CLOSE_TIMEOUT_S = 60.0
FEED_EVERY_S = 5.0
"""Records are written in bursts this far apart. One at a time takes much more CPU time, because caches are cold."""


class Sink(Protocol):
    def step(self, record: StepRecord) -> None: ...

    def decision(self, record: DecisionRecord) -> None: ...

    def close(self) -> None: ...


class Fuse(contextlib.AbstractContextManager["Fuse"]):
    """A context manager that suppresses exceptions, and warns of the first only. Later records are still tried."""

    def __init__(self, name: str, say: Callable[[str], None]) -> None:
        self._name = name
        self._say = say
        self._unwarned = threading.Lock()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.warn(f"failed ({type(error).__name__}: {error})")
        return isinstance(error, Exception)

    def warn(self, what: str) -> None:
        if self._unwarned.acquire(blocking=False):
            with contextlib.suppress(Exception):
                self._say(f"warning: {self._name} {what}. Training isn't affected, and steps.jsonl has every step.")


class Background:
    """Feeds a sink from a thread, so that a slow disk or network loses records instead of delaying a step."""

    def __init__(self, sink: Sink, fuse: Fuse, backlog: int = BACKLOG_RECORDS, every_s: float = FEED_EVERY_S) -> None:
        self._sink = sink
        self._fuse = fuse
        self._backlog = backlog
        self._every_s = every_s
        self._waiting: deque[tuple[Callable[[Any], None], Record]] = deque()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._feed, name="trimtab-monitor", daemon=True)
        self._thread.start()

    def step(self, record: StepRecord) -> None:
        self._offer(self._sink.step, record)

    def decision(self, record: DecisionRecord) -> None:
        self._offer(self._sink.decision, record)

    def close(self, timeout_s: float = CLOSE_TIMEOUT_S) -> None:
        self._closed.set()
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            self._fuse.warn(f"didn't finish within {timeout_s:g} s, so its last records may be missing")

    def _offer(self, write: Callable[[Any], None], record: Record) -> None:
        if len(self._waiting) < self._backlog:
            self._waiting.append((write, record))
        else:
            self._fuse.warn("can't keep up, so it will miss some records")

    def _feed(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(self._every_s)
            while self._waiting:
                write, record = self._waiting.popleft()
                with self._fuse:
                    write(record)
        with self._fuse:
            self._sink.close()
