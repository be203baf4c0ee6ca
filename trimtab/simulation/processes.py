"""Runs simulations in processes on this machine."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from trimtab.own_packages import prefer_own_packages

Submit = Callable[..., Future[Any]]
"""Starts a function on its arguments, as `Executor.submit` does."""


@contextlib.contextmanager
def local_pool(jobs: int, in_process: bool = False) -> Iterator[Submit]:
    if in_process:
        yield _run_now
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the arrays are small, and the workers already use every core
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield pool.submit
    finally:
        pool.shutdown(cancel_futures=True)


def _run_now(work: Callable[..., Any], *arguments: Any) -> Future[Any]:
    done: Future[Any] = Future()
    done.set_result(work(*arguments))
    return done


def _start_worker() -> None:
    prefer_own_packages()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
