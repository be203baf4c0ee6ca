"""The part of the plug-in that runs in verl's training workers. It sets the rate, and measures the gradient noise."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from verl.utils.tensordict_utils import chunk_tensordict

from trimtab.integrations.torch import GradientNoise
from trimtab.integrations.verl.hook import contained
from trimtab.integrations.verl.internals import MICRO_BATCH_CONTEXT, micro_batches_made_by
from trimtab.integrations.wrapping import nudge_embeddings, wrap


class Order(NamedTuple):
    """What holds for one call of `update_actor`."""

    rate_scale: float
    schedule_step: float
    """Where the run is on verl's schedule, in calls of `update_actor` at the job's own batch size."""
    halved_groups: int
    """The groups of the first update, if its responses come as two halves. Otherwise 0."""


def give(order: Order, engine: Any) -> float:
    """Returns the schedule's factor on the rate."""
    if not hasattr(engine, "trimtab"):
        engine.trimtab = SteeredEngine(engine)
    return engine.trimtab.obey(order)


def take_noise(engine: Any) -> dict[str, float]:
    return engine.trimtab.take_noise()


def nudge(engine: Any) -> None:
    engine.trimtab_nudge = nudge_embeddings(engine.module)


def end_nudge(engine: Any) -> None:
    engine.trimtab_nudge.remove()


class SteeredEngine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._rates: list[float] = []
        self._groups = 0
        self._ends: tuple[int, ...] = ()
        """The number of micro-batches after which each half of a measured update is done."""
        self._done = 0
        shards = engine.device_mesh.size(-1) if engine.engine_config.strategy == "fsdp" else 1
        clip = engine.optimizer_config.clip_grad
        self._noise = GradientNoise(engine.optimizer, max_grad_norm=clip, shards=shards, offload=True)
        wrap(engine, MICRO_BATCH_CONTEXT, self._micro_batch)
        wrap(engine, "forward_backward_batch", self._forward_backward)
        wrap(engine, "optimizer_step", self._optimizer_step)

    def obey(self, order: Order) -> float:
        scheduler = self._engine.lr_scheduler
        factors = [shape(order.schedule_step) for shape in scheduler.lr_lambdas]
        self._rates = [base * each * order.rate_scale for base, each in zip(scheduler.base_lrs, factors, strict=True)]
        self._groups = order.halved_groups
        return factors[0]

    def take_noise(self) -> dict[str, float]:
        signals, self._noise.signals = self._noise.signals, {}
        return signals

    def _optimizer_step(self, method: Callable[[], float]) -> float:
        """The scheduler never sees the scaled rate, so no checkpoint has the scale in it."""
        groups = self._engine.optimizer.param_groups
        scheduled = [group["lr"] for group in groups]
        for group, rate in zip(groups, self._rates, strict=False):
            group["lr"] = rate
        try:
            return method()
        finally:
            for group, rate in zip(groups, scheduled, strict=True):
                group["lr"] = rate

    def _forward_backward(self, method: Callable[..., Any], data: Any, loss: Any, forward_only: bool = False) -> Any:
        if forward_only or not self._groups:
            return method(data, loss, forward_only=forward_only)
        try:
            with micro_batches_made_by(self._in_halves):
                return method(data, loss, forward_only=False)
        finally:
            self._groups = 0
            self._ends = ()

    def _in_halves(self, prepare: Callable[..., Any], data: Any, **named: Any) -> Any:
        """Returns the micro-batches, of which none has responses of both halves, and the rows of each."""
        with contained("has no reading of this step's noise"):
            halves = chunk_tensordict(data, 2)
            (first, first_rows), (second, second_rows) = (prepare(data=half, **named) for half in halves)
            rows = first_rows and [*first_rows, *([len(halves[0]) + row for row in each] for each in second_rows)]
            self._noise.begin(2, self._groups)
            self._ends = len(first), len(first) + len(second)
            self._done = 0
            return [*first, *second], rows
        return prepare(data=data, **named)

    @contextmanager
    def _micro_batch(self, method: Callable[..., Any], *, is_last_micro_batch: bool) -> Iterator[None]:
        self._done += 1
        ends_a_half = self._done in self._ends
        with method(is_last_micro_batch=is_last_micro_batch or ends_a_half):
            yield
        if ends_a_half:
            with contained("has no reading of this step's noise"):
                self._noise.part_done()
