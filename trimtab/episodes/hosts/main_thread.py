"""A host's main thread, which runs one call at a time for the event loop. Only there can a signal interrupt a call."""

import asyncio
import contextlib
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from trimtab.config.user_code.errors import Hung

INTERRUPT_S = 2.0

Result = TypeVar("Result")


class Interrupted(BaseException):
    """Raised inside a call that has run out of time."""


class TooLate(Exception):
    """A call ran out of time, and was interrupted. The main thread is free again."""


class Deadline:
    """The time that a call may take. `excused_s` says how long it has queued behind others, which doesn't count."""

    def __init__(self, timeout_s: float, excused_s: Callable[[], float]) -> None:
        self.timeout_s = timeout_s
        self._excused_s = excused_s

    async def is_met_by(self, call: asyncio.Future[Any]) -> bool:
        """Wait for a call that has just begun."""
        call.add_done_callback(_mark_retrieved)
        began = time.monotonic()
        while not call.done():
            left_s = self.timeout_s + self._excused_s() - (time.monotonic() - began)
            if left_s <= 0:
                return False
            await asyncio.wait([call], timeout=left_s)
        return True


class MainThread:
    def __init__(self) -> None:
        self.stuck = asyncio.Event()
        """Set once a call could not be interrupted, after which the host is of no use."""
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._turn = asyncio.Lock()

    def submit(self, work: Callable[[], Result], name: str, deadline: Deadline | None = None) -> asyncio.Task[Result]:
        """The deadline counts from the call's turn. Shield the task, or a cancelled caller would lift the deadline."""
        task = asyncio.create_task(self._run_in_turn(work, name, deadline))
        task.add_done_callback(_mark_retrieved)
        return task

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGUSR1, _interrupt)
        while True:
            with contextlib.suppress(Interrupted, KeyboardInterrupt):  # it came just as the call ended
                work, future = self._calls.get()
                try:
                    future.set_result(_without_leftover_alarm(work))
                except BaseException as error:
                    future.set_exception(error)

    async def _run_in_turn(self, work: Callable[[], Result], name: str, deadline: Deadline | None) -> Result:
        async with self._turn:
            future = Future[Result]()
            self._calls.put((work, future))
            call = asyncio.wrap_future(future)
            if deadline is None or await deadline.is_met_by(call):
                return await call
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            await asyncio.wait([call], timeout=INTERRUPT_S)
            if call.done():
                raise TooLate
            self.stuck.set()
            raise Hung(f"{name} gave no answer in {deadline.timeout_s:g} s, and could not be interrupted")


def ignore_signal(*_: object) -> None:
    """An idle host's handler for the stop signals."""


@contextlib.contextmanager
def default_sigint() -> Iterator[None]:
    """Give the user's code Python's own handler, on which `_thread.interrupt_main` relies, unless it has set one."""
    try:
        if signal.getsignal(signal.SIGINT) is ignore_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, ignore_signal)


def _without_leftover_alarm(work: Callable[[], Result]) -> Result:
    try:
        with default_sigint():
            return work()
    finally:
        signal.alarm(0)  # it would ring in another group's call


def _interrupt(*_: object) -> None:
    raise Interrupted


def _mark_retrieved(future: asyncio.Future[Any]) -> None:
    if not future.cancelled():
        future.exception()
