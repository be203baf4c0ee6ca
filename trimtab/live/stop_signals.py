"""Turns the signals that end a job into requests to stop."""

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Iterator

SAME_REQUEST_S = 1.0
"""A supervisor may signal the driver and then its whole process group. That is one request, not an impatient user."""


@contextlib.contextmanager
def stop_requests(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` in the event loop for Ctrl-C, SIGTERM and a closed terminal, and ignore them all afterwards, so
    that the run gets to write its summary. Under `nohup`, a closed terminal is ignored throughout."""
    loop = asyncio.get_running_loop()
    first_at = None
    numbers = [signal.SIGINT, *_ending_signals()]

    def receive(number: int) -> None:
        nonlocal first_at
        if first_at is None:
            first_at = time.monotonic()
            stop()
        elif number == signal.SIGINT or (number == signal.SIGTERM and time.monotonic() - first_at > SAME_REQUEST_S):
            stop()

    for number in numbers:
        loop.add_signal_handler(number, receive, number)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def signals_interrupt() -> Iterator[None]:
    """Make SIGTERM and a closed terminal act as Ctrl-C does while a run starts. All handlers are then restored."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number in _ending_signals():
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM] if under_nohup else [signal.SIGTERM, signal.SIGHUP]
