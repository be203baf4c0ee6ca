"""Context parallelism: a team of ranks shares each pass, as in DeepSpeed-Ulysses (arXiv 2309.14509).

Each member takes an equal stretch of the pass's tokens through the model. Only attention needs them all, so around it
the members trade their tokens of every head for every token of their own heads.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Team:
    size: int = 1
    place: int = 0
    """Which member this rank is."""
    group: Any = None

    @classmethod
    def form(cls, size: int, timeout: timedelta) -> "Team":
        """All ranks call this. Neighbours make up a team, and any ranks that are left over get no passes."""
        own = ALONE
        if size > 1:
            rank = dist.get_rank()
            for first in range(0, dist.get_world_size() - size + 1, size):
                members = list(range(first, first + size))
                group = dist.new_group(members, timeout)
                if rank in members:
                    own = cls(size, rank - first, group)
        return own

    def own(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """This member's stretch of the values. Zeros are added at their end, so that the stretches are equal."""
        if self.size == 1:
            return values
        return np.pad(values, (0, -len(values) % self.size)).reshape(self.size, -1)[self.place]

    def by_heads(self, states: Tensor, tokens: int) -> Tensor:
        """Turn [own tokens, heads, dim] into [all tokens, own heads, dim]. Too few heads are repeated."""
        if self.size == 1:
            return states
        if states.shape[1] < self.size:
            states = states.repeat_interleave(self.size // states.shape[1], dim=1)
        traded = _AllToAll.apply(states.unflatten(1, (self.size, -1)).transpose(0, 1), self.group).flatten(0, 1)
        return traded[:tokens] if tokens < len(traded) else traded

    def by_tokens(self, states: Tensor) -> Tensor:
        """Turn [all tokens, own heads, dim] into [own tokens, heads, dim]."""
        if self.size == 1:
            return states
        if padding := -len(states) % self.size:
            states = pad(states, (0, 0, 0, 0, 0, padding))
        return _AllToAll.apply(states.unflatten(0, (self.size, -1)), self.group).transpose(0, 1).flatten(1, 2)

    def joined(self, values: Tensor, is_own: NDArray[np.bool_]) -> Tensor:
        """Put all the members' values together. Only this member's own have a gradient.

        Every member then computes the same loss, and their gradients add up to that of one rank.
        """
        if self.size == 1:
            return values
        places = torch.from_numpy(np.flatnonzero(is_own)).to(values.device)
        whole = values.new_zeros(len(is_own)).index_copy(0, places, values.detach())
        dist.all_reduce(whole, group=self.group)
        return whole.index_copy(0, places, values)


ALONE = Team()


class _AllToAll(torch.autograd.Function):
    """Sends the nth part of a tensor to the nth member. Doing so again undoes it."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group = group
        parts = parts.contiguous()
        traded = torch.empty_like(parts)
        dist.all_to_all_single(traded, parts, group=group)
        return traded

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(upstream, ctx.group), None
