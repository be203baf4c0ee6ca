"""Gives a sync call on an episode's own thread what Python keeps for the main thread, where TRL makes every call.

- **Alarms.** `lanes` keeps a function that sets alarms on the main thread, but may only find that out from a call
  that is under way. For that call, the thread has its own `SIGALRM` handler and timer. What the handler raises is
  raised at the call's next Python instruction.
- **sqlite.** A connection works on any thread. A call that uses one has it to itself until that call ends, so calls
  see each other's writes in the way that they would in TRL.
- **`asyncio.get_event_loop`** gives the thread a loop.

Outside a `SyncCall`, each stand-in does just what the real function does. This is the only file that patches the
standard library or uses its private names. It was checked against CPython 3.11, which documents both of those:
`sys._current_frames` and `PyThreadState_SetAsyncExc`.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import signal
import sqlite3
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from trimtab.episodes.hosts.keeper import STOP_SIGNALS

Result = TypeVar("Result")

SHORTEST_NAP_S = 0.5
"""Hundreds of timers that looked more often would take the CPU from the calls that they time."""

_real_signal = signal.signal
_real_getsignal = signal.getsignal
_real_alarm = signal.alarm
_real_setitimer = signal.setitimer
_real_connect = sqlite3.connect
_real_get_event_loop = asyncio.get_event_loop


class Abandoned(BaseException):
    """Ends a call that nobody waits for, when it next uses a connection."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.call: SyncCall[Any] | None = None
        self.handlers: dict[int, Any] = {}
        self.sqlite_turn = threading.Lock()
        """All the connections that one thread has made share this, so a call can use several in any order."""


_here = _ThreadState()
_latest_handlers: dict[int, Any] = {}
"""The last handler that any episode's thread has set. Its object's next call may set an alarm on the main thread."""


class SyncCall(Generic[Result]):
    """One call of the user's code, on whichever thread runs it."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self.set_an_alarm = False
        self._function = function
        self._alarm_due: float | None = None
        self._timer: _Timer | None = None
        self._turns: list[threading.Lock] = []
        self._abandoned = False
        self._changing_turns = threading.Lock()
        self._queued_since: float | None = None
        self._queued_s = 0.0

    def run(self) -> Result:
        _here.call = self
        try:
            return self._function()
        finally:
            _here.call = None
            self.give_up_turns()
            self.set_alarm(0)

    def queued_s(self) -> float:
        """How long it has waited for other calls to be done with a connection."""
        since = self._queued_since
        return self._queued_s if since is None else time.monotonic() - since

    def take_turn(self, turn: threading.Lock) -> None:
        if turn in self._turns:
            return
        if self._turns:  # this wait could be a deadlock, so it counts against the call's time
            turn.acquire()
        else:
            self._queued_since = time.monotonic()
            turn.acquire()
            self._queued_s = self.queued_s()
            self._queued_since = None
        with self._changing_turns:
            if self._abandoned:
                turn.release()
                raise Abandoned
            self._turns.append(turn)

    def give_up_turns(self) -> None:
        """This is for good. The event loop does it for a call that has hung, which would hold up all the others."""
        with self._changing_turns:
            self._abandoned = True
            turns, self._turns = self._turns, []
        for turn in turns:
            turn.release()

    def set_alarm(self, seconds: float, interval_s: float = 0.0) -> float:
        """Replace the call's alarm, and return the time that was left of it. The main thread has the real timer."""
        if self._timer:
            self._timer.cancel()
        now = time.monotonic()
        left_s = 0.0 if self._alarm_due is None else self._alarm_due - now
        self._alarm_due = now + seconds if seconds else None
        if seconds > 0:
            self.set_an_alarm = True
        if seconds and _off_main_thread():
            self._timer = _Timer(seconds, interval_s)
        elif seconds and _real_getsignal(signal.SIGALRM) is signal.SIG_DFL:
            _real_signal(signal.SIGALRM, _latest_handlers.get(signal.SIGALRM, signal.SIG_DFL))
        return max(0.0, left_s)


class _Timer:
    """An alarm for the thread that makes it. Other threads' computing doesn't count, as in TRL there would be none."""

    def __init__(self, seconds: float, interval_s: float) -> None:
        self._thread = threading.get_ident()
        self._handlers = _here.handlers
        self._own_clock = time.pthread_getcpuclockid(self._thread)
        self._own_began = time.clock_gettime(self._own_clock)
        self._idle_began = time.monotonic() - time.process_time()
        self._cancelled = threading.Event()
        self._ringing = threading.RLock()
        threading.Thread(target=self._wait, args=(seconds, interval_s), daemon=True).start()

    def cancel(self) -> None:
        with self._ringing:
            self._cancelled.set()

    def _spent_s(self) -> float:
        own_s = time.clock_gettime(self._own_clock) - self._own_began
        idle_s = time.monotonic() - time.process_time() - self._idle_began
        return own_s + max(0.0, idle_s)

    def _wait(self, due_s: float, interval_s: float) -> None:
        nap_s = due_s
        while not self._cancelled.wait(nap_s):
            with self._ringing:
                if self._cancelled.is_set():
                    return
                spent_s = self._spent_s()
                if spent_s >= due_s:
                    self._ring()
                    if not interval_s:
                        return
                    due_s += interval_s
            nap_s = max(due_s - spent_s, min(due_s, SHORTEST_NAP_S))

    def _ring(self) -> None:
        handler = self._handlers.get(signal.SIGALRM, _real_getsignal(signal.SIGALRM))
        try:
            if callable(handler):
                handler(signal.SIGALRM, sys._current_frames().get(self._thread))
        except BaseException as error:
            _raise_in(self._thread, error)


def _raise_in(thread: int, error: BaseException) -> None:
    """Python can only send a class to another thread, so send one whose instance is this very error."""
    carrier = type(type(error).__name__, (BaseException,), {"__new__": lambda *_: error})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(carrier))


def _off_main_thread() -> bool:
    return _here.call is not None and threading.current_thread() is not threading.main_thread()


def _getsignal(signalnum: int) -> Any:
    return _here.handlers.get(signalnum, _real_getsignal(signalnum))


def _signal(signalnum: int, handler: Any) -> Any:
    """A handler for a stop signal is accepted and never called: the run stops a host, and calls `close`."""
    if not (_off_main_thread() and signalnum in (signal.SIGALRM, *STOP_SIGNALS)):
        _here.handlers.pop(signalnum, None)
        return _real_signal(signalnum, handler)
    previous = _getsignal(signalnum)
    _here.handlers[signalnum] = handler
    if callable(handler):
        _latest_handlers[signalnum] = handler
    return previous


def _alarm(seconds: int) -> int:
    left_s = _here.call.set_alarm(seconds) if _here.call else 0.0
    return round(left_s) if _off_main_thread() else _real_alarm(seconds)


def _setitimer(which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
    if not (_here.call and which == signal.ITIMER_REAL):
        return _real_setitimer(which, seconds, interval)
    left_s = _here.call.set_alarm(seconds, interval)
    return (left_s, 0.0) if _off_main_thread() else _real_setitimer(which, seconds, interval)


def _get_event_loop() -> asyncio.AbstractEventLoop:
    try:
        return _real_get_event_loop()
    except RuntimeError:
        if not _off_main_thread():
            raise
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if _here.call:
            _here.call.take_turn(self.turn)
        return method(self, *arguments, **keywords)

    return guarded


class _Cursor(sqlite3.Cursor):
    execute = _in_turn(sqlite3.Cursor.execute)
    executemany = _in_turn(sqlite3.Cursor.executemany)
    executescript = _in_turn(sqlite3.Cursor.executescript)

    @property
    def turn(self) -> threading.Lock:
        return vars(self.connection)["turn"]


class _Connection(sqlite3.Connection):
    turn: threading.Lock
    execute = _in_turn(sqlite3.Connection.execute)
    executemany = _in_turn(sqlite3.Connection.executemany)
    executescript = _in_turn(sqlite3.Connection.executescript)
    commit = _in_turn(sqlite3.Connection.commit)
    rollback = _in_turn(sqlite3.Connection.rollback)
    __enter__ = _in_turn(sqlite3.Connection.__enter__)
    __exit__ = _in_turn(sqlite3.Connection.__exit__)  # or an abandoned call would roll back another's writes

    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


def _connect(database: Any, *arguments: Any, **keywords: Any) -> sqlite3.Connection:
    """A connection with a class of the user's own, or whose sharing the user has seen to, is left as it is."""
    if len(arguments) > 3 or "factory" in keywords or not keywords.get("check_same_thread", True):
        return _real_connect(database, *arguments, **keywords)
    keywords |= {"check_same_thread": False, "factory": _Connection}
    connection = _real_connect(database, *arguments, **keywords)
    connection.turn = _here.sqlite_turn
    return connection


def install() -> None:
    """Call this before the user's code is imported, since that may import these functions by name."""
    vars(signal).update(signal=_signal, getsignal=_getsignal, alarm=_alarm, setitimer=_setitimer)
    vars(asyncio).update(get_event_loop=_get_event_loop)
    for module in (sqlite3, sqlite3.dbapi2):
        vars(module).update(connect=_connect)
    os.register_at_fork(after_in_child=lambda: setattr(_here, "call", None))
