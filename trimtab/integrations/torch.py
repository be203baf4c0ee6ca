"""The measurements for any torch loop: `RewardGain`, and here `GradientNoise`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trimtab.errors import InputError
from trimtab.integrations.reward_gain import RewardGain
from trimtab.own_packages import own_package

with own_package("trainer", __name__):
    from trainer.noise import estimate_noise, halves_norms, noise_for_adam

__all__ = ["GradientNoise", "RewardGain"]

Part = TypeVar("Part")
PIECE = 2**22
"""Weights are compared in pieces of this many numbers, so that the temporary copies stay small."""


class GradientNoise:
    """Compares the gradient of the first half of a batch with that of the second. It changes no gradient.

        for micro_batch in noise.over(micro_batches, groups=16):
            loss_of(micro_batch).backward()
        controller.step(step_s=..., **noise.signals)

    The batch's gradient must be a mean over its groups, and the micro-batches independent draws of the same size. So
    don't sort them by length, or split a group among them. With one micro-batch, the halves are the ranks of DDP.
    While it measures, it keeps one more copy of the gradients, which under DDP costs one more all-reduce.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        max_grad_norm: float | None = None,
        every_steps: int = 1,
        shards: int = 1,
        offload: bool = False,
    ) -> None:
        """
        Args:
            max_grad_norm: Your clip, if any. With Adam or AdamW the norms are taken in Adam's metric, which needs it.
            shards: The ranks among which FSDP1 divides a weight. FSDP2's weights show that themselves.
            offload: Keep the copy of the gradients in CPU memory.
        """
        if every_steps < 1:
            raise InputError(f"every_steps is {every_steps}, but should be 1 or more")
        self.signals: dict[str, float] = {}
        """The last batch's `noise_signal` and `noise_variance`. It is empty if they were not measured."""
        self._optimizer = optimizer
        self._max_norm = max_grad_norm
        self._every_steps = every_steps
        self._shards = shards
        self._copies_on = "cpu" if offload else None
        self._batches = self._parts = self._done = self._groups = 0
        self._first: dict[Tensor, Tensor] = {}
        self._hooks: list[Any] = []

    def over(self, micro_batches: Iterable[Part], groups: int, loss_scale: float = 1.0) -> Iterator[Part]:
        """Yield a batch's micro-batches, and measure once the last has had its `backward`.

        `groups` is the size of the whole batch, on all ranks together. With a `GradScaler`, pass its `get_scale()`.
        """
        parts = list(micro_batches)
        self.begin(len(parts), groups, loss_scale)
        for part in parts:
            yield part
            self.part_done()

    def begin(self, parts: int, groups: int, loss_scale: float = 1.0) -> None:
        """Use this and `part_done` where `over` doesn't fit your loop. The gradients must be zero."""
        self._forget()
        due = self._batches % self._every_steps == 0
        self._batches += 1
        by_rank = parts == 1 and _ranks() > 1 and not any(map(self._is_sharded, self._weights()))
        self._parts = parts if due and groups > 1 and (parts > 1 or by_rank) else 0
        self.signals = {}
        self._done = 0
        self._groups = groups
        self._loss_scale = loss_scale
        if self._parts == 1 and dist.get_rank() < _ranks() // 2:  # a hook sees the gradient before DDP averages it
            self._hooks = [weight.register_hook(partial(self._add_to_first, weight)) for weight in self._weights()]

    @torch.no_grad()
    def part_done(self) -> None:
        """Call this after each part's `backward`, and before any clipping."""
        self._done += 1
        if self._done == self._parts // 2:
            gradients = {weight: _local(weight.grad) for weight in self._weights() if weight.grad is not None}
            self._first = {weight: each.to(self._copies_on, copy=True) for weight, each in gradients.items()}
        if self._done == self._parts:
            self.signals = self._measured()
            self._forget()

    def _measured(self) -> dict[str, float]:
        weights = [weight for weight in self._weights() if weight.grad is not None]
        # FSDP has no gradient to copy while its sync is off.
        if not weights or (not self._first and self._is_sharded(weights[0])):
            return {}
        count = self._parts if self._parts > 1 else _ranks()
        sizes: list[Any] = [self._groups * (count // 2) / count, self._groups * (count - count // 2) / count]
        clip = 1.0
        if self._max_norm:
            (square,) = self._summed(weights, lambda weight: ([piece @ piece] for piece in self._pieces(weight.grad)))
            clip = self._max_norm / max(math.sqrt(square), self._max_norm)
        if not clip > 0:
            return {}
        if all("betas" in group for group in self._optimizer.param_groups) and self._keeps_mean_squares(weights[0]):
            estimate = noise_for_adam(sizes, self._summed(weights, partial(self._adam_norms, clip)))
        else:
            *halves, whole = self._summed(weights, self._plain_norms)
            estimate = estimate_noise(sizes, halves, whole)
        signals = {"noise_signal": estimate.signal, "noise_variance": estimate.variance}
        return signals if all(map(math.isfinite, estimate)) else {}

    def _keeps_mean_squares(self, weight: Tensor) -> bool:
        state = self._optimizer.state.get(weight)
        return not state or getattr(state.get("exp_avg_sq"), "shape", None) == weight.shape

    def _adam_norms(self, clip: float, weight: Tensor) -> Iterator[list[Tensor]]:
        settings = self._optimizer.param_groups[0]
        state = self._optimizer.state.get(weight)
        squares = _local(state["exp_avg_sq"]).reshape(-1).split(PIECE) if state else None
        for index, (first, whole) in enumerate(self._halves(weight)):
            square = squares[index].to(whole) if squares else 0.0
            yield halves_norms(first, whole - first, square, clip, settings["betas"][1], settings.get("eps", 1e-8))

    def _plain_norms(self, weight: Tensor) -> Iterator[list[Tensor]]:
        return ([each @ each for each in (first, whole - first, whole)] for first, whole in self._halves(weight))

    def _halves(self, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pieces of the first half's part of the gradient, each with that of the whole."""
        assert weight.grad is not None
        first = self._first.pop(weight) if weight in self._first else torch.zeros_like(_local(weight.grad))
        if _ranks() > 1 and not self._is_sharded(weight):
            first = first.to(weight.grad.device)
            dist.all_reduce(first)
            first /= _ranks()
        pieces = zip(self._pieces(first), self._pieces(weight.grad), strict=True)
        return ((part.to(whole.device), whole) for part, whole in pieces)

    def _pieces(self, tensor: Any) -> Iterator[Tensor]:
        return (piece.float() / self._loss_scale for piece in _local(tensor).reshape(-1).split(PIECE))

    def _is_sharded(self, weight: Tensor) -> bool:
        return self._shards > 1 or isinstance(weight, DTensor)

    def _replicas(self, weight: Tensor) -> int:
        """How many ranks hold each number of the weight."""
        if not isinstance(weight, DTensor):
            return _ranks() // self._shards
        shards = [weight.device_mesh.size(i) for i, each in enumerate(weight.placements) if each.is_shard()]
        return _ranks() // math.prod(shards)

    def _summed(self, weights: Sequence[Tensor], rows_of: Any) -> list[float]:
        """Add up each column over all pieces of all weights, on all ranks, in float64."""
        totals = []
        for weight in weights:
            replicas = self._replicas(weight)
            totals += [torch.stack(row).double() / replicas for row in rows_of(weight)]
        total = torch.stack(totals).sum(dim=0)
        if _ranks() > 1:
            dist.all_reduce(total)
        return total.tolist()

    def _weights(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"] if each.requires_grad]

    def _add_to_first(self, weight: Tensor, gradient: Tensor) -> None:
        self._first[weight] = self._first.get(weight, 0) + gradient.detach()

    def _forget(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._first = {}
        self._hooks = []


def _ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
