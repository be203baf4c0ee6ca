"""Lets a `transformers` model take a prefix tree as one flat row, with no padding.

Only attention needs to know which sequence a token belongs to. Each path's unshared tokens attend to the whole path,
which is ordinary causal attention, aligned at the last token. With a kernel for it, all paths go through one call.
Otherwise paths of similar length are padded into blocks.
"""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.cache_utils import DynamicCache, DynamicLayer

from trainer import varlen
from trainer.attention import attend
from trainer.internals import attention_implementation
from trainer.packing import padded_blocks
from trainer.prefix_tree import Indices, PrefixTree
from trainer.team import Team

NAME = "prefix_tree"
ALIKE_TOKENS = 16
"""Paths may share a block if their shared prefixes are about this close in length."""
PADDING = -1


def use_trees_if_possible(model: Any) -> None:
    """Switch to tree attention, unless the model has sliding windows, recurrent layers or non-standard attention."""
    full_attention = all(type(layer) is DynamicLayer for layer in DynamicCache(config=model.config).layers)
    replaceable = model.is_backend_compatible() and attention_implementation(model) == "sdpa"
    if full_attention and replaceable and model.config.get_text_config() is model.config:
        model.set_attn_implementation(NAME)


def would_take_trees(config: Any) -> bool:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    use_trees_if_possible(model)
    return takes_trees(model)


def takes_trees(model: Any) -> bool:
    return attention_implementation(model) == NAME


class TreeAttention:
    """Attention over one prefix tree. It is built once, and used by every layer."""

    def __init__(self, tree: PrefixTree, device: torch.device, team: Team) -> None:
        self._tree = tree
        self._device = device
        self._team = team
        self._layout: _EndToEnd | _InBlocks | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Tensors are [nodes, heads, dim], and have this member's nodes."""
        query, key, value = (self._team.by_heads(each, len(self._tree.tokens)) for each in (query, key, value))
        if self._layout is None:
            self._layout = (_EndToEnd if varlen.has_kernel(query, key, value) else _InBlocks)(self._tree, self._device)
        return self._team.by_tokens(self._layout(query, key, value, scale))


class _EndToEnd:
    """The paths' unshared nodes follow each other already, so only the keys and the values have to be gathered."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        own = [(path, len(path) - shared) for path, shared in zip(tree.paths, tree.shared, strict=True)]
        paths, queries = zip(*sorted((each for each in own if each[1]), key=lambda each: each[0][-1]), strict=True)
        self._nodes = torch.from_numpy(np.concatenate(paths)).to(device) if any(tree.shared) else None
        self._sequences = varlen.Sequences(list(queries), list(map(len, paths)), device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._nodes is not None:
            key, value = _Spread.apply(key, self._nodes), _Spread.apply(value, self._nodes)
        return self._sequences.attend(query.contiguous(), key.contiguous(), value.contiguous(), scale)


class _InBlocks:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        keys = []
        queries = []
        for block in _blocks(tree):
            rows = np.full((len(block), len(tree.paths[block[0]])), PADDING)
            for row, index in zip(rows, block, strict=True):
                row[: len(tree.paths[index])] = tree.paths[index]
            keys.append(rows)
            queries.append(rows[:, min(tree.shared[index] for index in block) :])
        self._keys = _Cells(keys, device)
        self._queries = _Cells(queries, device)
        nodes, first_cells = np.unique(np.concatenate(queries, axis=None), return_index=True)
        self._cell_of_node = torch.from_numpy(first_cells[nodes != PADDING]).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        blocks = zip(self._queries.of(query), self._keys.of(key), self._keys.of(value), strict=True)
        cells = [attend(*block, scale).transpose(1, 2).flatten(0, 1) for block in blocks]
        return torch.cat(cells).index_select(0, self._cell_of_node)


def _blocks(tree: PrefixTree) -> list[list[int]]:
    """Group paths into blocks of similar length and shared prefix, longest first. A fully shared path needs no row."""
    alike = defaultdict(list)
    for index, (path, shared) in enumerate(zip(tree.paths, tree.shared, strict=True)):
        if shared < len(path):
            alike[shared // ALIKE_TOKENS].append(index)
    return [
        [indices[place] for place in block]
        for indices in alike.values()
        for block in padded_blocks([len(tree.paths[index]) for index in indices])
    ]


class _Cells:
    def __init__(self, blocks: list[Indices], device: torch.device) -> None:
        """Padding points at node 0. That is harmless, as it follows a row's tokens and none of them attends to it."""
        self._shapes = [block.shape for block in blocks]
        self._sizes = [block.size for block in blocks]
        self._nodes = torch.from_numpy(np.concatenate(blocks, axis=None).clip(min=0)).to(device)

    def of(self, states: Tensor) -> list[Tensor]:
        """Gather states of shape [nodes, heads, dim] into one [rows, heads, width, dim] tensor for each block."""
        blocks = _Spread.apply(states, self._nodes).split(self._sizes)
        return [block.unflatten(0, shape).transpose(1, 2) for block, shape in zip(blocks, self._shapes, strict=True)]


class _Spread(torch.autograd.Function):
    """`index_select`, but a shared node's gradient is summed in float32: bfloat16 would lose its later terms."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.shape = states.shape
        return states.contiguous().index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (indices,) = ctx.saved_tensors
        total = upstream.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, indices, upstream.float()).to(upstream.dtype), None


def _attend(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, tree_attention: TreeAttention, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return tree_attention(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5)[None], None


AttentionInterface.register(NAME, _attend)
