"""Computes one rank's part of a batch's gradient, and measures gradient noise and importance weights on the way."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.batch import Batch, Sample, advantages, teaches
from trainer.config import StepConfig
from trainer.ess import WeightSums, sums_by_lag
from trainer.logprobs import token_logprobs
from trainer.loss import summed_loss
from trainer.noise import NoiseEstimate, estimate_noise, random_halves
from trainer.packing import plan_micro_batches
from trainer.shards import local
from trainer.tree_attention import takes_trees

SUMMED_AT_ONCE = 2**22


@dataclass
class Drift:
    """How far the trainer's probabilities were from the sampler's, over one rank's tokens."""

    token_weights: list[dict[int, WeightSums]] = field(default_factory=list)
    sequence_log_weights: list[float] = field(default_factory=list)
    absolute_gap: float = 0.0
    on_policy_gap: float = 0.0
    on_policy_tokens: int = 0


class GradientPass:
    """Computes the batch's gradient and leaves it on the model. The result doesn't depend on the number of ranks."""

    def __init__(self, model: Any, device: torch.device, batch: Batch, config: StepConfig) -> None:
        self._model, self._device, self._batch, self._config = model, device, batch, config
        loss_tokens = sum(int(sample.loss_mask.sum()) for group in batch.groups for sample in group)
        self._scale = dist.get_world_size() / max(1, loss_tokens)  # FSDP averages over ranks, and we want their sum
        self.drift = Drift()

    def run(self) -> tuple[float, NoiseEstimate | None]:
        """Returns the gradient's norm, and the noise estimate if the batch asks for one."""
        count = len(self._batch.groups)
        if not self._batch.measure_noise or count < 2:
            self._accumulate(list(range(count)))
            (total,) = self._summed_over_ranks([self._squared_norm()])
            return total**0.5, None
        halves = random_halves(count, seed=self._config.seed * 1_000_003 + self._batch.version)
        self._accumulate(halves[0])
        first, early = self._squared_norm(), self._take_gradients()
        self._accumulate(halves[1])
        second = self._squared_norm()
        self._add_back(early)
        *parts, total = self._summed_over_ranks([first, second, self._squared_norm()])
        return total**0.5, estimate_noise([len(half) for half in halves], parts, total)

    def _accumulate(self, group_indices: list[int]) -> None:
        groups = [group for index in group_indices if teaches(group := self._batch.groups[index])]
        rows = [row for group in groups for row in zip(group, advantages(group), strict=True)]
        lengths = [[len(sample.tokens) for sample in group] for group in groups]
        budget = self._batch.micro_batch_tokens or self._config.micro_batch_tokens
        plans = plan_micro_batches(lengths, dist.get_world_size(), budget, padded=not takes_trees(self._model))
        for indices in plans[dist.get_rank()]:
            if indices:
                self._backward([rows[index] for index in indices])
            else:
                self._backward_nothing()

    def _backward(self, rows: list[tuple[Sample, float]]) -> None:
        samples = [sample for sample, _ in rows]
        masks = [sample.loss_mask for sample in samples]
        counts = np.array([mask.sum() for mask in masks])
        sampled = np.concatenate([sample.logprobs[sample.loss_mask] for sample in samples])
        token_advantages = np.repeat(np.array([advantage for _, advantage in rows], dtype=np.float32), counts)

        logprobs = token_logprobs(self._model, [sample.tokens for sample in samples], masks, self._config.temperature)
        loss = summed_loss(logprobs, self._tensor(sampled), self._tensor(token_advantages), self._config.loss)
        (loss * self._scale).backward()

        log_weights = logprobs.detach().cpu().numpy().astype(np.float64) - sampled
        lags = self._batch.version - np.concatenate([sample.versions[sample.loss_mask] for sample in samples])
        self.drift.token_weights.append(sums_by_lag(log_weights, lags))
        self.drift.sequence_log_weights += [float(part.sum()) for part in np.split(log_weights, counts.cumsum()[:-1])]
        self.drift.absolute_gap += float(np.abs(log_weights).sum())
        on_policy = np.repeat([sample.versions[0] == self._batch.version for sample in samples], counts)
        self.drift.on_policy_gap += float(np.abs(log_weights[on_policy]).sum())
        self.drift.on_policy_tokens += int(on_policy.sum())

    def _backward_nothing(self) -> None:
        """Run a dummy pass with zero gradient, so that this rank takes part in the other ranks' collectives."""
        (token_logprobs(self._model, [np.zeros(2, np.int32)], [np.ones(1, np.bool_)], 1.0).sum() * 0).backward()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        taken = [(weight, weight.grad) for weight in self._model.parameters() if weight.grad is not None]
        self._model.zero_grad()
        return taken

    def _add_back(self, taken: list[tuple[Tensor, Tensor]]) -> None:
        for weight, gradient in taken:
            if weight.grad is None:
                weight.grad = gradient
            else:
                local(weight.grad).add_(local(gradient))

    def _squared_norm(self) -> Tensor:
        """The squared norm of this rank's gradient.

        Pieces are added up in float64, because the noise estimate is a small difference between such norms.
        """
        gradients = (local(weight.grad) for weight in self._model.parameters() if weight.grad is not None)
        squares = [piece @ piece for gradient in gradients for piece in gradient.reshape(-1).split(SUMMED_AT_ONCE)]
        return torch.stack([*squares, torch.zeros((), device=self._device)]).double().sum()

    def _summed_over_ranks(self, values: list[Tensor]) -> list[float]:
        stacked = torch.stack(values)
        dist.all_reduce(stacked)
        return stacked.tolist()
