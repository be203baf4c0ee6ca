"""Lets a `transformers` trainer use FSDP on CPU ranks, over gloo. `accelerate` turns FSDP on only for accelerators."""

import os
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from torch.distributed.fsdp import FullyShardedDataParallel


def join(rank: int, ranks: int, rendezvous_file: str) -> None:
    """Call this once in each rank's process, before a trainer is made."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_PORT": 0}
    os.environ.update(
        {key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo"
    )
    dist.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=ranks)
    PartialState(cpu=True)
    usual = AcceleratorState.__init__

    def with_fsdp(state: Any, *arguments: Any, fsdp_plugin: Any = None, **named: Any) -> None:
        usual(state, *arguments, fsdp_plugin=fsdp_plugin, **named)
        if fsdp_plugin:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = with_fsdp  # type: ignore[method-assign]
    wrap = FullyShardedDataParallel.__init__

    def on_cpu(module: Any, *arguments: Any, **named: Any) -> None:
        wrap(module, *arguments, **named | {"device_id": torch.device("cpu")})  # FSDP1 takes cpu:0 for another device

    FullyShardedDataParallel.__init__ = on_cpu  # type: ignore[method-assign]


def arguments(version: int, **more: Any) -> dict[str, Any]:
    """What a trainer's config needs."""
    config = {"version": version, "cpu_ram_efficient_loading": False, "sync_module_states": False}
    return {"fsdp": True, "fsdp_config": config | more}
