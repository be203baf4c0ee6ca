"""The Ray actor on a slot. It runs an engine, a trainer rank or both.

This module must not import torch, because `prepare` may have to set `CUDA_VISIBLE_DEVICES` first.
"""

import contextlib
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import ray

from sampler.engine import EngineConfig
from trainer.config import Lora, TrainerConfig
from trimtab.cluster.worker.cpu_slots import Pacer
from trimtab.cluster.worker.messages import Call, Later, NodeInfo, Report, Setup
from trimtab.cluster.worker.node import prepare_process
from trimtab.heavy_imports import heavy_imports

if TYPE_CHECKING:
    from trimtab.cluster.worker.sampler_role import SamplerRole
    from trimtab.cluster.worker.trainer_role import TrainerRole

T = TypeVar("T")


class Worker:
    """Runs all computation on one thread, so that one role computes at a time and orders fall between engine steps.

    The compute thread steps the engine whenever its mailbox is empty, so it never waits for the driver while it has
    work. Each call names its attempt, and a late call from an abandoned attempt does nothing.
    """

    def __init__(self) -> None:
        self._sampler: SamplerRole | None = None
        self._trainer: TrainerRole | None = None
        self._mailbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._attempt = 0
        self._sampling_since: float | None = None
        threading.Thread(target=self._compute, name="compute", daemon=True).start()

    @ray.method
    def prepare(self, setup: Setup, name: str, gpus: str | None, attempt: int) -> NodeInfo:
        self._pacer = Pacer(setup.cpu_share)
        self._hang_timeout_s = setup.hang_timeout_s
        self._attempt = attempt
        self._most_threads = setup.most_threads
        self._fixed_threads = setup.fixed_threads
        return prepare_process(setup, name, gpus)

    @ray.method
    def start_engine(self, kind: str, config: EngineConfig, lora: Lora | None) -> int:
        """Start the engine and leave it asleep, so that either role may come first. Return its KV size in tokens."""

        def start() -> int:
            with heavy_imports():
                from trimtab.cluster.worker.sampler_role import start_sampler

            self._sampler = start_sampler(kind, config, lora, self._pacer, self._most_threads)
            return self._sampler.engine.kv_capacity_tokens

        return self._on_compute_thread(start)

    @ray.method
    def start_trainer(self, config: TrainerConfig, device: int) -> None:
        def start() -> None:
            with heavy_imports():
                from trimtab.cluster.worker.idle_cores import fix_threads
                from trimtab.cluster.worker.trainer_role import TrainerRole

            if self._fixed_threads:
                fix_threads(self._fixed_threads)
            self._trainer = TrainerRole(config, device, self._pacer, self._most_threads)

        self._on_compute_thread(start)

    @ray.method
    def reset(self, attempt: int) -> None:
        """Drop all work, ready for a new attempt. Raise if the engine has ever failed, as it can't be trusted again."""
        self._attempt = attempt
        if self._trainer:
            self._trainer.rank.abort()
            self._on_compute_thread(self._trainer.reset)
        if self._sampler:
            self._sampler = self._on_compute_thread(self._sampler.emptied)
        if self._failure:
            raise self._failure

    @ray.method
    def reseed(self, engine_seed: int, trainer_seed: int) -> None:
        """Take the seeds of another run of the same job. After a `reset`, nothing else of the last run is left."""
        if self._sampler:
            self._on_compute_thread(partial(self._sampler.engine.reseed, engine_seed))
        if self._trainer:
            config = self._trainer.rank.config
            self._trainer.rank.config = replace(config, step=replace(config.step, seed=trainer_seed))

    @ray.method
    def abort(self) -> None:
        """Free the trainer rank from a collective that a peer will never join."""
        if self._trainer:
            self._trainer.rank.abort()

    @ray.method
    def call_trainer(self, attempt: int, call: Call) -> Any:
        """Run a method of `TrainerRole`, and return its result."""
        work = partial(call.method, self._trainer, *call.arguments)
        return self._on_compute_thread(lambda: work() if attempt == self._attempt else None)

    @ray.method
    def trainer_result(self, later: Later) -> Any:
        """Wait for work that the trainer rank does in the background, without holding up the compute thread."""
        assert self._trainer
        return self._trainer.result_of(later)

    @ray.method
    def order_sampler(self, attempt: int, orders: list[Call]) -> None:
        """Queue methods of `SamplerRole`. Their results come back in later reports.

        No engine step falls between them, so groups that were dealt together start together.
        """

        def obey_all() -> None:
            for order in orders:
                self._obey(attempt, order)

        self._mailbox.put(obey_all)

    @ray.method
    def poll(self, attempt: int, wait_s: float) -> Report:
        """Return the sampler's report. This is also the heartbeat, and it raises if the engine is stuck or broken."""
        if self._sampler is None or attempt != self._attempt:
            time.sleep(wait_s)
            return Report()
        report = self._sampler.collect(wait_s)
        since = self._sampling_since
        if since is not None and time.monotonic() - since > self._hang_timeout_s:
            self._failure = TimeoutError(f"its engine has been stuck for {self._hang_timeout_s:g} s")
        if self._failure:
            raise self._failure
        return report

    def _obey(self, attempt: int, order: Call) -> None:
        if attempt == self._attempt:
            self._sampling_since = time.monotonic()
            try:
                order.method(self._sampler, *order.arguments)
            except Exception:
                if attempt == self._attempt:  # otherwise the engine is fine, and its weights died with the trainer
                    raise
            finally:
                self._sampling_since = None

    def _on_compute_thread(self, work: Callable[[], T]) -> T:
        future: Future[T] = Future()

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
                if self._mailbox.empty() and self._sampler and self._sampler.has_work and not self._failure:
                    self._obey(self._attempt, Call(type(self._sampler).step))
                else:
                    self._mailbox.get()()
            except Exception as error:
                _log(error)
                self._failure = self._failure or error


def _log(error: Exception) -> None:
    with contextlib.suppress(OSError):  # a full disk must not end the compute thread
        traceback.print_exception(error)
    traceback.clear_frames(error.__traceback__)  # the frames may keep a broken process group open, and its peers stuck
