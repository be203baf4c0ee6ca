"""Where simulations run: in processes on this machine, or as tasks on a Ray cluster."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Protocol

from trimtab.own_packages import prefer_own_packages


class Pool(Protocol):
    def submit(self, work: Callable[..., float], /, *arguments: Any) -> Future[float]: ...


@contextlib.contextmanager
def open_pool(jobs: int, address: str | None) -> Iterator[Pool]:
    if address:
        from trimtab.cluster.ray_cluster import joined_cluster

        with joined_cluster(address):
            yield _RayPool()
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the arrays are small, and the workers already use every core
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


class _RayPool:
    def __init__(self) -> None:
        import ray

        self._call = ray.remote(_call)

    def submit(self, work: Callable[..., float], /, *arguments: Any) -> Future[float]:
        future: Future[float] = self._call.remote(work, *arguments).future()
        return future


def _call(work: Callable[..., float], *arguments: Any) -> float:
    return work(*arguments)


def _start_worker() -> None:
    prefer_own_packages()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
