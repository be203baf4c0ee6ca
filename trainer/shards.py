"""Builds a sharded model, and moves its state to a group of any other size.

FSDP2 splits every weight by rows, so a new rank gets its rows from the few old ranks that have them. No rank
gathers the model, and nothing is recomputed, so a resize is exact.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from trainer.internals import block_class_names

MOMENTS = ("exp_avg", "exp_avg_sq")
Shard = dict[str, Tensor]
"""One rank's rows, keyed `weight/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`, and Adam's `step/NAME`."""


def rows_of(total_rows: int, rank: int, ranks: int) -> range:
    each = -(-total_rows // ranks)
    return range(min(rank * each, total_rows), min((rank + 1) * each, total_rows))


def reshard(own: Shard, shapes: Mapping[str, torch.Size], before: int, after: int, device: torch.device) -> Shard:
    """Move the state from the first `before` ranks of the process group to its first `after`. All ranks call this.

    It empties `own` as it goes, so a rank never holds much more than the larger of its two shards.
    """
    rank = dist.get_rank()
    members = range(dist.get_world_size())
    nothing = torch.zeros((), device=device)
    steps = torch.stack([own.pop(f"step/{name}", nothing) for name in shapes])
    dist.broadcast(steps, 0)
    moved = {f"step/{name}": step.clone() for name, step in zip(shapes, steps, strict=True)}
    for name, (rows, *rest) in shapes.items():
        had = [rows_of(rows, member, before) for member in members]
        gets = [rows_of(rows, member, after) for member in members]
        receiving = [_overlap(gets[rank], each) for each in had]
        sending = [_overlap(had[rank], each) for each in gets]
        for key in (f"{kind}/{name}" for kind in ("weight", *MOMENTS)):
            moved[key] = nothing.new_empty(len(gets[rank]), *rest)
            dist.all_to_all_single(moved[key], own.pop(key, nothing.new_empty(0, *rest)), receiving, sending)
    return moved if rank < after else {}


def _overlap(one: range, other: range) -> int:
    return max(0, min(one.stop, other.stop) - max(one.start, other.start))


def local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def skeleton_of(model: nn.Module, frozen_dtype: torch.dtype = torch.float32, device: str = "meta") -> Any:
    """Copy the model with empty weights, which on the meta device take no memory. Buffers and ties are kept."""

    def hollow(weight: Tensor) -> nn.Parameter:
        dtype = torch.float32 if weight.requires_grad else frozen_dtype
        return nn.Parameter(torch.empty(weight.shape, dtype=dtype, device=device), weight.requires_grad)

    return copy.deepcopy(model, memo={id(weight): hollow(weight) for weight in model.parameters()})


def shard(skeleton: Any, mesh: DeviceMesh, device: torch.device, dtype: torch.dtype, checkpointing: bool) -> Any:
    """A sharded copy on `device`, with uninitialised weights, that computes in `dtype`.

    One rank in float32 has nothing to gather or to cast, and goes without FSDP's copies of the weights and gradients.
    """
    plain = mesh.size() == 1 and dtype == torch.float32
    model = skeleton_of(skeleton, dtype, device.type if plain else "meta")
    if checkpointing:  # `transformers` does this only in training mode, with dropout on
        for block in _blocks(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
    if plain:
        return model.to(device)
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in reversed(_blocks(model)):
        # On CPU, keep the gathered weights to save an all-gather, unless checkpointing shows that memory is short.
        fully_shard(block, mesh=mesh, mp_policy=precision, reshard_after_forward=checkpointing or device.type != "cpu")
    fully_shard(model, mesh=mesh, mp_policy=precision)
    model.to_empty(device=device)
    for name, buffer in skeleton.named_buffers(remove_duplicate=False):
        model.get_buffer(name).copy_(buffer)
    return model


def free_gathered_weights(model: nn.Module) -> None:
    """Call this after a forward pass without gradients, as no backward pass will come to free them."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _blocks(model: nn.Module) -> list[nn.Module]:
    names = block_class_names(model)
    return [module for module in model.modules() if type(module).__name__ in names]


def fill_from(whole: nn.Module, sharded: nn.Module, rank: int, ranks: int) -> None:
    """Copy this rank's rows of every weight from an unsharded model."""
    weights = {name: weight.detach() for name, weight in whole.named_parameters()}
    for name, weight in sharded.named_parameters():
        rows = rows_of(len(weight), rank, ranks)
        local(weight).copy_(weights[name][rows.start : rows.stop])
