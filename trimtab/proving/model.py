"""The real trainer rank and the real engine of a run, on one thread of this process."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from sampler.decoders import BatchedDecoder
from sampler.engine import EngineConfig, EngineStep
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from trainer.batch import Batch, StepResult
from trainer.buckets import NamedWeights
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


class FollowingEngine(TorchEngine):
    """Computes with the trainer's newest weights, but loads them only when it needs them. With few tokens to a
    response, several steps may pass between two tokens, and a load can cost as much as a step."""

    def __init__(self, config: EngineConfig, newest_weights: Callable[[], NamedWeights]) -> None:
        super().__init__(config)
        self.is_behind = True
        self.resting: set[int] = set()
        """The identities of the rollouts that get no token in the next step. A recurrent model's can't rest."""
        self._newest_weights = newest_weights

    @property
    def model(self) -> Any:
        self._catch_up()
        return super().model

    def step(self) -> EngineStep:
        self._catch_up()
        return super().step()

    @torch.inference_mode()
    def _advance(self, version: int) -> tuple[list[Rollout], int]:
        """The cache has no way to leave a row out of a pass, so a resting one is computed and taken back."""
        running, prefill_tokens = super()._advance(version)
        rows = [row for row, rollout in enumerate(running) if id(rollout) in self.resting]
        blocks_others = bool(self._waiting) and len(rows) == len(running)  # resting rows would never free the cache
        if rows and not blocks_others and isinstance(self._decoder, BatchedDecoder):
            self._decoder.take_back(rows)
            for row in rows:
                running[row].take_back()
        return running, prefill_tokens

    def _catch_up(self) -> None:
        if self.is_behind:
            self.load_weights(self._newest_weights(), self.version or 0)
            self.is_behind = False


class Model:
    def __init__(self, checked: CheckedJob, stack: ExitStack) -> None:
        """`stack` undoes what this changes in the process."""
        if dist.is_initialized():
            raise InputError("a scenario that names a job can't run in a process that has a torch process group")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # how a sum is split among threads changes its rounding
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        disable_progress_bar()
        weights = local_weights(checked.job.model.name, checked.job.model.revision)
        config = trainer_config(checked, weights)
        try:
            self._rank = TrainerRank(config)
        except IncompleteModel as error:
            raise InputError(f"model.name: {error}") from None
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trimtab-"))) / "rendezvous"
        stack.callback(self._rank.leave)
        self._rank.join(str(rendezvous), rank=0, ranks=1)
        self._base = BaseWeights(weights, config.lora, "cpu") if config.lora else None
        sampling = replace(engine_config(checked, weights, 0), max_concurrency=UNLIMITED_SEATS)
        self.engine = FollowingEngine(sampling, self._weights)
        self._updates = checked.job.train.updates
        self._start: Start | None = None
        self._has_moved = False

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._rank.export().values())

    def step(self, batch: Batch) -> StepResult:
        if not (self._start or self._has_moved):
            self._start = self._rank.mark_start(batch)
        result = self._updates.summed_up(batch, [self._rank.step(each) for each in self._updates.of(batch)])
        self._has_moved |= result.updated
        self.engine.is_behind |= result.updated
        self.engine.version = batch.version + 1
        return result

    def kl_from_start(self, batch: Batch) -> float | None:
        """The distance that the model has moved, if a reading is due after this batch's step."""
        return self._rank.kl_from(self._start) if self._start and self._start.is_due(batch) else None

    def snapshot(self) -> Shard:
        """A copy of the trained weights and Adam's state."""
        return {name: tensor.clone() for name, tensor in self._rank.export().items()}

    def restore(self, snapshot: Shard) -> None:
        """The weights keep their version's number, as the run's steps go on being counted."""
        for name, tensor in self._rank.export().items():
            tensor.copy_(snapshot[name])
        self.engine.is_behind = True

    def _weights(self) -> NamedWeights:
        """One rank has whole weights, so they need no gathering, and no checksum as they cross no process."""
        rank = self._rank
        state = rank.export()
        weights: NamedWeights = ((name, state[f"weight/{name}"]) for name in rank.shapes)
        if self._base:
            weights = self._base.merged({name: weight.to(rank.dtype) for name, weight in weights}, rank.dtype)
        return chain(weights, rank.buffers.items())
