"""A Ray actor on one slot. It can host an engine, a trainer rank or both. It imports torch only once it is ready."""

import contextlib
import queue
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from sampler.engine import EngineConfig
from trainer.config import Lora, TrainerConfig
from trimtab.heavy_imports import heavy_imports
from trimtab.worker.cpu_slots import Pacer
from trimtab.worker.messages import Hello, Order, Report, Setup
from trimtab.worker.node import settle_in

if TYPE_CHECKING:
    from trimtab.worker.sampler_host import SamplerHost
    from trimtab.worker.trainer_host import TrainerHost


class Worker:
    """All computing happens on one thread, so one role computes at a time and orders fall between engine steps.

    That thread waits for orders when the engine is idle. It never waits for the driver while there is work.
    Calls name their leg of the run: one that arrives late, from a leg that was abandoned, does nothing.
    """

    def __init__(self) -> None:
        self._sampler: SamplerHost | None = None
        self._trainer: TrainerHost | None = None
        self._mailbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._leg = 0
        self._sampling_since: float | None = None
        threading.Thread(target=self._compute, name="compute", daemon=True).start()

    def prepare(self, setup: Setup, name: str, gpus: str | None, leg: int) -> Hello:
        self._pacer, self._hang_timeout_s, self._leg = Pacer(setup.cpu_share), setup.hang_timeout_s, leg
        return settle_in(setup, name, gpus)

    def start_engine(self, kind: str, config: EngineConfig, lora: Lora | None) -> int:
        """Leaves the engine asleep, so that either role may come first. Returns its KV capacity in tokens."""

        def start() -> int:
            with heavy_imports():
                from trimtab.worker.sampler_host import make_host

                import_module("transformers.modeling_utils")

            self._sampler = make_host(kind, config, lora, self._pacer)
            return self._sampler.engine.kv_capacity_tokens

        capacity: int = self._call(start)
        return capacity

    def start_trainer(self, config: TrainerConfig, device: int) -> None:
        def start() -> None:
            with heavy_imports():
                from trimtab.worker.trainer_host import make_host

                import_module("transformers.modeling_utils")

            self._trainer = make_host(config, device, self._pacer)

        self._call(start)

    def reset(self, leg: int) -> None:
        """Back to how it was at the start. One whose engine has failed can't be trusted again, and says so."""
        self._leg = leg
        self.abort()
        if self._trainer:
            self._call(self._trainer.reset)
        if self._sampler:
            self._sampler = self._call(self._sampler.successor)
        if self._failure:
            raise self._failure

    def abort(self) -> None:
        if self._trainer:
            self._trainer.rank.abort()

    def trainer(self, leg: int, method: str, *arguments: Any) -> Any:
        return self._call(lambda: getattr(self._trainer, method)(*arguments) if leg == self._leg else None)

    def order(self, leg: int, orders: list[Order]) -> None:
        for method, arguments in orders:
            self._mailbox.put(partial(self._obey, leg, method, arguments))

    def poll(self, leg: int, wait_s: float) -> Report:
        """Also the heartbeat. A trainer's work may take long, so only the engine's is timed here."""
        if self._sampler is None or leg != self._leg:
            time.sleep(wait_s)
            return Report()
        report, since = self._sampler.collect(wait_s), self._sampling_since
        if since is not None and time.monotonic() - since > self._hang_timeout_s:
            self._failure = TimeoutError(f"its engine has been stuck for {self._hang_timeout_s:g} s")
        if self._failure:
            raise self._failure
        return report

    def _obey(self, leg: int, method: str, arguments: Sequence[Any]) -> None:
        if leg == self._leg:
            self._sampling_since = time.monotonic()
            try:
                getattr(self._sampler, method)(*arguments)
            except Exception:
                if leg == self._leg:  # else its weights were lost with the trainer, through no fault of its own
                    raise
            finally:
                self._sampling_since = None

    def _call(self, work: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()

        def answer() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                _log(error)
                future.set_exception(error)

        self._mailbox.put(answer)
        return future.result()

    def _compute(self) -> None:
        while True:
            try:
                if self._mailbox.empty() and self._is_generating():
                    self._obey(self._leg, "step", ())
                else:
                    self._mailbox.get()()
            except Exception as error:
                _log(error)
                self._failure = self._failure or error

    def _is_generating(self) -> bool:
        engine = self._sampler.engine if self._sampler and not self._failure else None
        return engine is not None and engine.version is not None and engine.busy


def _log(error: Exception) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the compute thread
        traceback.print_exception(error)
    traceback.clear_frames(error.__traceback__)  # they may hold a broken group open, and its other ranks waiting
