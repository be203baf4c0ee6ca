"""The process that runs a job's real trials, one after another. It keeps Ray and the workers up between them.

Each trial is a new `Driver` on the old slots. So the weights, Adam's state, the engines' caches and seeds, the order of
the prompts, the controller and the reward's processes all start afresh.
"""

import asyncio
import contextlib
import gc
import os
import shutil
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from controller.policy import Policy
from trimtab.config.job import Job
from trimtab.config.policy_file import check_policy
from trimtab.data.model_files import local_weights
from trimtab.errors import InputError, RunError
from trimtab.live.launch import cluster_for, survey
from trimtab.live.stop_signals import signals_interrupt
from trimtab.own_packages import prefer_own_packages
from trimtab.preflight.checks import CheckedJob, preflight
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.run_folder import RunFolder
from trimtab.records.step_record import StepRecord
from trimtab.tuning.past_run import steps_of

if TYPE_CHECKING:
    from trimtab.cluster.slot_pool import SlotPool
    from trimtab.live.driver import Driver

STOP = "stop"
"""Asks that the trial end after its current step."""


class Order(NamedTuple):
    policy: Policy
    seed: int
    seconds: float


class Ended(NamedTuple):
    summary: dict[str, Any]
    steps: list[StepRecord]


def serve(job: Job, scratch: Path, pipe: Connection) -> None:
    """Answers each `Order` with its steps' records and then an `Ended`. It ends after an error, which it sends too."""
    prefer_own_packages()
    os.setsid()  # on Ctrl-C, it is the parent that ends this process
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with (
        contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt, asyncio.CancelledError),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)  # the parent may have been killed
        stack.enter_context(signals_interrupt())
        try:
            checked = preflight(job, Policy(), lambda cluster: survey(cluster, stack))
            trials = _Trials(checked, local_weights(job.model.name, job.model.revision), scratch, pipe)
            stack.enter_context(cluster_for(checked, None))
            while True:
                order = pipe.recv()
                if isinstance(order, Order):  # a STOP can come just after its trial has ended
                    pipe.send(trials.run(order))
                    gc.collect()  # frees the last trial's weights in the object store
        except (InputError, RunError) as error:
            pipe.send(error)


class _Trials:
    def __init__(self, checked: CheckedJob, weights: str, scratch: Path, pipe: Connection) -> None:
        self._checked = checked
        self._weights = weights
        self._scratch = scratch
        self._pipe = pipe
        self._slots: SlotPool | None = None

    def run(self, order: Order) -> Ended:
        from trimtab.live.driver import Driver  # imports Ray, which must come after the cluster's settings

        check_policy(order.policy, self._checked.limits)
        checked = self._checked.under(order.policy)[0].updated(train={"seed": order.seed, "max_time_s": order.seconds})
        first = self._slots is None  # the workers keep their logs open in the first trial's folder
        path = Path(tempfile.mkdtemp(dir=self._scratch))
        folder = RunFolder(path, checked.job, checked.policy)
        (path / "logs").mkdir()
        with (path / "logs/rewards.log").open("ab") as log:
            driver = Driver(checked, self._weights, folder, [folder, self], _ignore, time.monotonic, log, False)
            status = asyncio.run(self._drive(driver))
        self._slots = driver.slots
        summary = folder.close({"status": status} | driver.figures())
        ended = Ended(summary, steps_of(path, summary))
        if not first:
            shutil.rmtree(path, ignore_errors=True)
        return ended

    def step(self, record: StepRecord) -> None:
        self._pipe.send(record)

    def decision(self, record: DecisionRecord) -> None:
        """Tuning reads no decisions."""

    async def _drive(self, driver: "Driver") -> str:
        def obey() -> None:
            try:
                self._pipe.recv()
                driver.end_early()
            except (EOFError, ConnectionError):  # the parent has gone, so stop at once
                loop.remove_reader(self._pipe.fileno())
                driver.interrupt()
                driver.interrupt()

        loop = asyncio.get_running_loop()
        loop.add_reader(self._pipe.fileno(), obey)
        return await driver.run(self._slots)


def _ignore(_: str) -> None:
    """A trial's messages would drown the search's."""
