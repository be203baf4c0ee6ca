"""Starts, reuses and ends the processes that run real trials."""

import contextlib
import multiprocessing
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from trimtab.config.job import Job
from trimtab.errors import InputError, RunError
from trimtab.records.step_record import StepRecord
from trimtab.tuning.trial_process import STOP, Ended, Order, serve

EXIT_TIMEOUT_S = 30.0


class TrialClient:
    """Starts a trial process for one job, and sends it orders."""

    def __init__(self, job: Job, folder: Path) -> None:
        self.job = job
        try:  # it is beside the job, not in /tmp, because all machines of a cluster must share a run folder
            self._scratch = Path(tempfile.mkdtemp(prefix=".trial-", dir=folder)).resolve()
        except OSError as error:
            raise InputError(f"real trials need to write in {folder}: {error.strerror}") from None
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(job, self._scratch, theirs))
        self._process.start()
        theirs.close()

    def run(self, order: Order, should_stop: Callable[[list[StepRecord]], bool]) -> Ended:
        """`should_stop` is shown the steps so far, after each one."""
        steps: list[StepRecord] = []
        stopping = False
        try:
            self._pipe.send(order)
            while isinstance(message := self._pipe.recv(), StepRecord):
                steps.append(message)
                if not stopping and should_stop(steps):
                    stopping = True
                    self._pipe.send(STOP)
        except (EOFError, OSError):
            raise RunError("its process died") from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        self._pipe.close()
        self._process.terminate()
        self._process.join(EXIT_TIMEOUT_S)
        self._process.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)


class TrialPool:
    """Keeps the processes of only one job waiting, as a warm one holds its GPUs."""

    def __init__(self) -> None:
        self._idle: list[TrialClient] = []
        self._busy: set[TrialClient] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lease(self, job: Job, folder: Path) -> Iterator[TrialClient]:
        """A process whose trial ends with an error is not used again."""
        with self._lock:
            for other in [client for client in self._idle if client.job != job]:
                self._idle.remove(other)
                other.close()
            client = self._idle.pop() if self._idle else TrialClient(job, folder)
            self._busy.add(client)
        try:
            yield client
        except BaseException:
            client.close()
            raise
        else:
            self._idle.append(client)
        finally:
            self._busy.discard(client)

    def close(self) -> None:
        for client in (*self._idle, *self._busy):
            client.close()
