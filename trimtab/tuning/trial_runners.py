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


class Runner:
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
            while not isinstance(message := self._pipe.recv(), Ended | Exception):
                steps.append(message)
                if not stopping and (stopping := should_stop(steps)):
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


class Runners:
    """Keeps the runners of only one job waiting, as a warm runner holds its GPUs."""

    def __init__(self) -> None:
        self._idle: list[Runner] = []
        self._busy: set[Runner] = set()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lease(self, job: Job, folder: Path) -> Iterator[Runner]:
        """A runner whose trial ends with an error is not used again."""
        with self._lock:
            for other in [runner for runner in self._idle if runner.job != job]:
                self._idle.remove(other)
                other.close()
            self._busy.add(runner := self._idle.pop() if self._idle else Runner(job, folder))
        try:
            yield runner
        except BaseException:
            runner.close()
            raise
        else:
            self._idle.append(runner)
        finally:
            self._busy.discard(runner)

    def close(self) -> None:
        for runner in (*self._idle, *self._busy):
            runner.close()
