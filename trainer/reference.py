"""The reference model of a KL term, which is the model that training starts from, without any adapter."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trainer.config import TrainerConfig
from trainer.fused import fuse
from trainer.pretrained import pretrained
from trainer.shards import fill_from, free_gathered_weights, local, shard, skeleton_of


class Reference:
    """Under LoRA it is the trained model with its adapter scaled to zero. Otherwise it is a frozen, sharded copy.

    The copy is read from the model's files each time that the ranks form, so role moves and checkpoints don't carry it.
    """

    def __init__(self, config: TrainerConfig, trained: Any, skeleton: Any, mesh: DeviceMesh, fuses: bool) -> None:
        self._model = trained
        self._shared = config.lora is not None
        if not self._shared:
            frozen = skeleton_of(skeleton).requires_grad_(False)
            dtype = getattr(torch, config.dtype)
            self._model = shard(frozen, mesh, torch.device(config.device), dtype, checkpointing=False)
            fill_from(pretrained(config), self._model, mesh.get_rank(), mesh.size())
            if fuses:  # or its rounding would differ from the trained model's
                fuse(self._model)

    @property
    def own_rows(self) -> list[Tensor]:
        """The tensors that it keeps on the device beyond the trained model's."""
        return [] if self._shared else [local(weight) for weight in self._model.parameters()]

    @contextlib.contextmanager
    def model(self) -> Iterator[Any]:
        """The model, for a forward pass without gradients, which all ranks must make together."""
        adapters = [module for module in self._model.modules() if self._shared and hasattr(module, "set_scale")]
        for adapter in adapters:
            adapter.set_scale("default", 0.0)
        try:
            with torch.no_grad():
                yield self._model
        finally:
            for adapter in adapters:
                adapter.set_scale("default", 1.0)
        free_gathered_weights(self._model)
