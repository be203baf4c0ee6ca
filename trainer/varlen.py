"""Causal attention for sequences of any lengths in one FlashAttention call, where the device has a kernel for it."""

import traceback
from functools import cache
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from trainer.attention import attend

TRIED_LENGTHS = ((200, 200), (5, 150), (140, 300), (1, 9))
"""The queries and the keys of each sequence that is tried. torch may pick another kernel for under 128 queries."""
LARGEST_ERROR = 0.05


class Sequences:
    """Sequences laid end to end. Each has a query for some of its last tokens, and a key and a value for all."""

    def __init__(self, queries: list[int], keys: list[int], device: torch.device) -> None:
        self._ends = [torch.from_numpy(np.cumsum([0, *each], dtype=np.int32)).to(device) for each in (queries, keys)]
        self._longest = max(queries), max(keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Tensors are [tokens, heads, dim]."""
        kernel = import_module("torch.nn.attention.varlen").varlen_attn
        grouped = {"enable_gqa": True} if "enable_gqa" in kernel.__code__.co_varnames else {}  # older ones need no flag
        return kernel(query, key, value, *self._ends, *self._longest, scale=scale, window_size=(-1, 0), **grouped)


def has_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.is_cuda and is_right(query.device, query.dtype, query.shape[1:], key.shape[1:], value.shape[1:])


@cache
def is_right(device: torch.device, dtype: torch.dtype, *shapes: torch.Size) -> bool:
    """Try the kernel once, forward and backward, for queries, keys and values with these heads.

    Which kernel torch picks depends on its version, the GPU and the shapes. Some are missing, and some align the causal
    mask with the first key and not the last, which would give a wrong gradient with no error.
    """
    # This may be called within a layer that is recomputed, whose hooks must not see these tensors.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        try:
            error = _error(device, dtype, shapes)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            traceback.print_exc()
            error = float("inf")
    if not error < LARGEST_ERROR:
        print(f"varlen_attn is off by {error:.2g}, so attention runs on padded blocks", flush=True)
    return error < LARGEST_ERROR


def _error(device: torch.device, dtype: torch.dtype, shapes: tuple[torch.Size, ...]) -> float:
    queries, keys = map(list, zip(*TRIED_LENGTHS, strict=True))
    lengths = queries, keys, keys
    draws = torch.Generator().manual_seed(0)
    inputs = [torch.randn(sum(each), *shape, generator=draws) for each, shape in zip(lengths, shapes, strict=True)]
    upstream = torch.randn(sum(queries), shapes[0][0], shapes[2][1], generator=draws)
    scale = shapes[0][1] ** -0.5

    on_device = [each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
    query, key, value = on_device
    mixed = Sequences(queries, keys, device).attend(query, key, value, scale)
    results = [mixed, *torch.autograd.grad(mixed, on_device, upstream.to(mixed))]

    rows = [
        each.requires_grad_().transpose(0, 1)[None].split(sizes, 2) for each, sizes in zip(inputs, lengths, strict=True)
    ]
    plain = torch.cat([attend(query, key, value, scale) for query, key, value in zip(*rows, strict=True)], 2)
    plain = plain[0].transpose(0, 1)
    expected = [plain, *torch.autograd.grad(plain, inputs, upstream)]
    errors = [(ours.cpu() - right).norm() / right.norm() for ours, right in zip(results, expected, strict=True)]
    return float(torch.stack(errors).detach().max())
