"""Lets the gradient accumulation of a `transformers` trainer change during a run.

The trainer counts its epochs, its end and its resume in optimizer steps of one size. Here they are counted in
micro-batches instead, so a run trains on the same prompts in the same order whatever its batch sizes are.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trimtab.integrations.trl_internals import INIT_TRAINING_STATE, RUN_EPOCH
from trimtab.integrations.wrapping import wrap


@dataclass
class Position:
    """How many micro-batches have been trained on in all, and where in its data the run is."""

    done: int = 0
    epoch: int = 0
    in_epoch: int = 0


class ElasticLoop:
    def __init__(self, trainer: Any, stored_position: Callable[[], Position | None]) -> None:
        """It must be made before `train` is called. `stored_position` gives that of the checkpoint just loaded."""
        self.position = Position()
        self.first_accumulation = trainer.args.gradient_accumulation_steps
        self._trainer = trainer
        self._stored_position = stored_position
        self._budget = self._max_steps = self._unsteered_steps = self._epoch_size = self._epoch_steps = 0
        self.steps_done = 0.0
        """The progress before this step, in steps of the first size. The learning rate's schedule goes by it."""
        wrap(trainer, "train", self._train)
        wrap(trainer, INIT_TRAINING_STATE, self._init_state)
        wrap(trainer, RUN_EPOCH, self._run_epoch)
        wrap(trainer, "get_batch_samples", self._get_batch)

    def set_accumulation(self, micro_batches: int) -> None:
        """Call this between two steps."""
        self._trainer.args.gradient_accumulation_steps = micro_batches

    def _train(self, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.first_accumulation = self._trainer.args.gradient_accumulation_steps
        try:
            return method(*arguments, **named)
        finally:
            self.set_accumulation(self.first_accumulation)

    def _micro_batches_in(self, steps: int) -> int:
        """An epoch's last step may be short."""
        epochs, rest = divmod(steps, self._epoch_steps)
        return int(epochs * self._epoch_size + rest * self.first_accumulation)

    def _steps_left(self) -> int:
        return math.ceil(max(0, self._budget - self.position.done) / self._trainer.args.gradient_accumulation_steps)

    def _init_state(self, method: Callable[..., Any], max_steps: int, *arguments: Any, **named: Any) -> tuple[int, int]:
        epoch, in_epoch = method(max_steps, *arguments, **named)
        args = self._trainer.args
        step = self._trainer.state.global_step
        stored = self._stored_position()
        self._max_steps = max_steps
        self._unsteered_steps = 0 if stored else step
        self.position = stored or Position(0, epoch, in_epoch)
        if args.ignore_data_skip:
            self.position.in_epoch = 0
        return self.position.epoch, self.position.in_epoch

    def _run_epoch(self, method: Callable[..., Any], **named: Any) -> Any:
        """The epoch ends when its data does, and not after a number of steps."""
        self._epoch_size = named["steps_in_epoch"]
        self._epoch_steps = named["num_update_steps_per_epoch"]
        self._budget = self._micro_batches_in(self._max_steps)
        self.position.done = self.position.done or self._micro_batches_in(self._unsteered_steps)
        if named["epoch"] != self.position.epoch:
            self.position.epoch = named["epoch"]
            self.position.in_epoch = 0
        return method(**named | {"num_update_steps_per_epoch": 2 * named["steps_in_epoch"] + 2})

    def _get_batch(self, method: Callable[..., Any], batches: Iterator[Any], _: int, device: Any) -> Any:
        """The trainer also steps whenever its count divides by the accumulation, so a change makes one step short."""
        position = self.position
        state = self._trainer.state
        size = self._trainer.args.gradient_accumulation_steps
        epochs, rest = divmod(position.done, self._epoch_size)
        self.steps_done = epochs * self._epoch_steps + rest / self.first_accumulation
        left_in_step = size - position.in_epoch % size
        left_in_run = max(1, self._budget - position.done)
        samples, items = method(batches, min(left_in_step, left_in_run), device)
        position.done += len(samples)
        position.in_epoch += len(samples)
        state.max_steps = state.global_step + 1 + self._steps_left()
        if samples and left_in_run < left_in_step:  # before transformers 5.27, nothing else makes it step here
            self.set_accumulation(position.in_epoch)
        if not samples:
            self._trainer.control.should_epoch_stop = True
        return samples, items
