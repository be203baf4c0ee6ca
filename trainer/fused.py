"""Fuses the elementwise work of a layer, which would otherwise move far more bytes than its matrix products.

Norms use torch's own fused kernel. RoPE and SwiGLU are each one compiled kernel, forward and backward.
"""

import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from trainer.config import can_fuse
from trainer.tree_attention import TreeAttention, takes_trees


def fuse(model: Any) -> bool:
    """Return False, and change nothing, if the model's layers are of another kind."""
    if not (can_fuse(model.config.to_dict()) and takes_trees(model)):
        return False
    for module in model.modules():
        for ending, forward in (("RMSNorm", _norm), ("MLP", _mlp), ("Attention", _attention)):
            if type(module).__name__.endswith(ending):
                module.forward = partial(forward, module)
    return True


def compile_small_layers(model: nn.Module) -> None:
    """Compile the norms and the MLPs of any model. Attention stays eager, as each pass has its own tree."""
    for module in model.modules():
        if type(module).__name__.endswith(("RMSNorm", "MLP")):
            module.compile(dynamic=True)


class Kernel:
    """An elementwise function that is compiled when first called. Where that fails, it runs unfused."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.failed = False
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *tensors: Tensor) -> Any:
        tensors = tuple(each.detach().contiguous() for each in tensors)
        if not self.failed:
            try:
                self._compiled = self._compiled or torch.compile(self.function)
                return self._compiled(*tensors)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                traceback.print_exc()
                print(f"{self.function.__name__} can't be compiled, so it runs unfused", flush=True)
                self.failed = True
        return self.function(*tensors)


@Kernel
def rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = states.chunk(2, dim=-1)
    return states * cos + torch.cat([-second, first], dim=-1) * sin


@Kernel
def gated(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


@Kernel
def gated_backward(upstream: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(upstream * up, gate), upstream * silu(gate)


KERNELS = (rotated, gated, gated_backward)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotated(states, cos, sin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return rotated(upstream, cos, -sin), None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gated(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        return gated_backward(upstream, *ctx.saved_tensors)


def _norm(norm: Any, states: Tensor) -> Tensor:
    return rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _mlp(mlp: Any, states: Tensor) -> Tensor:
    return mlp.down_proj(_SwiGlu.apply(mlp.gate_proj(states), mlp.up_proj(states)))


def _attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    tree_attention: TreeAttention,
    **_: Any,
) -> tuple[Tensor, None]:
    shape = hidden_states.shape[1], -1, layer.head_dim
    query, key, value = (each(hidden_states).view(shape) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query), layer.k_norm(key)
    cos, sin = (each.squeeze(0)[:, None] for each in position_embeddings)
    mixed = tree_attention(_Rope.apply(query, cos, sin), _Rope.apply(key, cos, sin), value, layer.scaling)
    return layer.o_proj(mixed.flatten(1)[None]), None
