"""Where simulations run: in processes on this machine, or as tasks on a Ray cluster."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from trimtab.own_packages import prefer_own_packages

Submit = Callable[..., Future[float]]
"""Starts a function on its arguments, as `Executor.submit` does."""


@contextlib.contextmanager
def open_pool(jobs: int, address: str | None) -> Iterator[Submit]:
    if address:
        from trimtab.cluster.ray_cluster import joined_cluster

        with joined_cluster(address):
            import ray

            call = ray.remote(lambda work, *arguments: work(*arguments))
            yield lambda *work: call.remote(*work).future()
        return
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the arrays are small, and the workers already use every core
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield pool.submit
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    prefer_own_packages()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
