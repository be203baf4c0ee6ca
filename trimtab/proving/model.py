"""The real trainer rank and the real engine of a run, on one thread of this process."""

import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from sampler.torch_engine import TorchEngine
from trainer.batch import Batch, StepResult
from trainer.distance import Start
from trainer.pretrained import IncompleteModel
from trainer.rank import TrainerRank
from trainer.shards import Shard
from trimtab.cluster.weights.lora_merge import BaseWeights
from trimtab.cluster.worker_configs import engine_config, trainer_config
from trimtab.data.model_files import local_weights
from trimtab.errors import InputError
from trimtab.preflight.checks import CheckedJob

UNLIMITED_SEATS = 2**30


class Model:
    """The engine always has the trainer's newest weights."""

    def __init__(self, checked: CheckedJob, stack: ExitStack) -> None:
        """`stack` undoes what this changes in the process."""
        if dist.is_initialized():
            raise InputError("a scenario that names a job can't run in a process that has a torch process group")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # how a sum is split among threads changes its rounding
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        disable_progress_bar()
        weights = local_weights(checked.job.model.name)
        config = trainer_config(checked, weights)
        try:
            self._rank = TrainerRank(config)
        except IncompleteModel as error:
            raise InputError(f"model.name: {error}") from None
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trimtab-"))) / "rendezvous"
        stack.callback(self._rank.leave)
        self._rank.join(str(rendezvous), rank=0, ranks=1)
        self._base = BaseWeights(weights, config.lora, "cpu") if config.lora else None
        self.engine = TorchEngine(replace(engine_config(checked, weights, 0), max_concurrency=UNLIMITED_SEATS))
        self._start: Start | None = None
        self._has_moved = False
        self._publish(0)

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._rank.export().values())

    def step(self, batch: Batch) -> StepResult:
        if not (self._start or self._has_moved):
            self._start = self._rank.mark_start(batch)
        result = self._rank.step(batch)
        self._has_moved |= result.updated
        if result.updated:
            self._publish(batch.version + 1)
        else:
            self.engine.version = batch.version + 1
        return result

    def kl_from_start(self, batch: Batch) -> float | None:
        """The distance that the model has moved, if a reading is due after this batch's step."""
        return self._rank.kl_from(self._start) if self._start and self._start.is_due(batch) else None

    def snapshot(self) -> Shard:
        """A copy of the trained weights and Adam's state."""
        return {name: tensor.clone() for name, tensor in self._rank.export().items()}

    def restore(self, snapshot: Shard, version: int) -> None:
        for name, tensor in self._rank.export().items():
            tensor.copy_(snapshot[name])
        self._publish(version)

    def _publish(self, version: int) -> None:
        """One rank has whole weights, so they need no gathering, and no checksum as they cross no process."""
        rank = self._rank
        state = rank.export()
        weights = ((name, state[f"weight/{name}"]) for name in rank.shapes)
        if self._base:
            adapter = {name: weight.to(rank.dtype) for name, weight in weights}
            self.engine.load_weights(chain(self._base.merged(adapter, rank.dtype), rank.buffers.items()), version)
        else:
            self.engine.load_weights(chain(weights, rank.buffers.items()), version)
