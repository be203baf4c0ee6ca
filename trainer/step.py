"""Computes one rank's part of a batch's gradient, and measures gradient noise and importance weights on the way."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.batch import Batch, Group, Sample, advantages, has_gradient
from trainer.config import StepConfig
from trainer.ess import WeightSums, sums_by_lag
from trainer.gain import GainTerms, advantage_weights, gain_terms
from trainer.logprobs import token_logprobs
from trainer.loss import LossInputs, token_losses, token_weights
from trainer.noise import NoiseEstimate, halves_norms, noise_for_adam, random_halves
from trainer.packing import plan_micro_batches
from trainer.reference import Reference
from trainer.shards import local
from trainer.tree_attention import takes_trees

SUMMED_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}


@dataclass
class Drift:
    """How far the trainer's probabilities were from the sampler's, over one rank's tokens."""

    gain_terms: np.ndarray
    """A row for each group of the batch, with the `GainTerms` of this rank's responses."""
    token_weights: list[dict[int, WeightSums]] = field(default_factory=list)
    sequence_log_weights: list[float] = field(default_factory=list)
    absolute_gap: float = 0.0
    on_policy_gap: float = 0.0
    on_policy_tokens: int = 0
    truncated_tokens: int = 0
    metric_sums: Counter[str] = field(default_factory=Counter)


class Row(NamedTuple):
    """A sample that has a token in the loss."""

    sample: Sample
    advantage: float
    group: int
    gain_weight: float


class GradientPass:
    """Computes the batch's gradient and leaves it on the model. The result doesn't depend on the number of ranks."""

    def __init__(
        self, model: Any, device: torch.device, batch: Batch, config: StepConfig, reference: Reference | None = None
    ) -> None:
        self._model = model
        self._device = device
        self._batch = batch
        self._config = config
        self._reference = reference
        self._sequences = sum(map(len, batch.groups))
        self._loss_tokens = sum(int(sample.loss_mask.sum()) for group in batch.groups for sample in group)
        self.drift = Drift(np.zeros((len(batch.groups), len(GainTerms._fields))))

    def run(self, mean_squares: Mapping[Tensor, Tensor], max_norm: float) -> tuple[float, NoiseEstimate | None]:
        """Returns the gradient's norm, and the noise estimate if the batch asks for one.

        `mean_squares` has Adam's second moment for this rank's rows of each weight.
        """
        count = len(self._batch.groups)
        if not self._batch.measure_noise or count < 2:
            self._accumulate(list(range(count)))
            return self._norm(), None
        halves = random_halves(count, seed=self._config.seed * 1_000_003 + self._batch.version)
        self._accumulate(halves[0])
        early = self._take_gradients()
        self._accumulate(halves[1])
        self._add_back(early)
        norm = self._norm()
        sums = self._summed_over_ranks(self._halves_norms(early, mean_squares, max_norm / max(norm, max_norm)), 3)
        return norm, noise_for_adam([len(half) for half in halves], sums)

    def _accumulate(self, group_indices: list[int]) -> None:
        groups = self._batch.groups
        scored = [_rows_of(groups[index], index) for index in group_indices if has_gradient(groups[index])]
        rows = [row for group in scored for row in group]
        lengths = [[len(row.sample.tokens) for row in group] for group in scored]
        budget = self._batch.micro_batch_tokens or self._config.micro_batch_tokens
        plans = plan_micro_batches(lengths, dist.get_world_size(), budget, padded=not takes_trees(self._model))
        for indices in plans[dist.get_rank()]:
            if indices:
                self._backward([rows[index] for index in indices])
            else:
                self._backward_nothing()

    def _backward(self, rows: list[Row]) -> None:
        samples = [row.sample for row in rows]
        masks = [sample.loss_mask for sample in samples]
        counts = np.array([mask.sum() for mask in masks])
        sampled = np.concatenate([sample.logprobs[sample.loss_mask] for sample in samples])
        token_advantages = np.repeat(np.array([row.advantage for row in rows], dtype=np.float32), counts)

        logprobs, reference = self._logprobs([sample.tokens for sample in samples], masks)
        sequences = self._tensor(np.repeat(np.arange(len(rows)), counts))
        inputs = LossInputs(
            logprobs=logprobs,
            sampler_logprobs=self._tensor(sampled),
            advantages=self._tensor(token_advantages),
            sequences=sequences,
            config=self._config.loss,
            reference_logprobs=reference,
        )
        losses, metrics = token_losses(inputs)
        loss = (losses * token_weights(inputs, self._loss_tokens, self._sequences)).sum()
        (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and we want their sum

        log_weights = logprobs.detach().cpu().numpy().astype(np.float64) - sampled
        lags = self._batch.version - np.concatenate([sample.versions[sample.loss_mask] for sample in samples])
        self.drift.token_weights.append(sums_by_lag(log_weights, lags))
        self.drift.sequence_log_weights += [float(part.sum()) for part in np.split(log_weights, counts.cumsum()[:-1])]
        self.drift.absolute_gap += float(np.abs(log_weights).sum())
        on_policy = np.repeat([sample.versions[0] == self._batch.version for sample in samples], counts)
        self.drift.on_policy_gap += float(np.abs(log_weights[on_policy]).sum())
        self.drift.on_policy_tokens += int(on_policy.sum())
        self.drift.metric_sums.update({name: float(each.detach().sum()) for name, each in metrics.items()})
        self.drift.truncated_tokens += int((log_weights > np.log(self._config.loss.max_importance_weight)).sum())
        self._add_gain(rows, log_weights, lags, counts)

    def _add_gain(self, rows: list[Row], log_weights: np.ndarray, lags: np.ndarray, counts: np.ndarray) -> None:
        terms = gain_terms(log_weights, lags, counts, np.array([row.gain_weight for row in rows]))
        np.add.at(self.drift.gain_terms, [row.group for row in rows], terms)

    def _backward_nothing(self) -> None:
        """Run a dummy pass with zero gradient, so that this rank takes part in the other ranks' collectives."""
        (self._logprobs([np.zeros(2, np.int32)], [np.ones(1, np.bool_)])[0].sum() * 0).backward()

    def _logprobs(self, sequences: list[np.ndarray], masks: list[np.ndarray]) -> tuple[Tensor, Tensor | None]:
        """The trainer's and the reference's. The reference goes first, while no activations take up memory."""
        reference = None
        if self._reference:
            with self._reference.model() as model:
                reference = token_logprobs(model, sequences, masks, self._config.temperature)
        return token_logprobs(self._model, sequences, masks, self._config.temperature), reference

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _gradients(self) -> dict[Tensor, Tensor]:
        return {weight: weight.grad for weight in self._model.parameters() if weight.grad is not None}

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        taken = self._gradients()
        self._model.zero_grad()
        return taken

    def _add_back(self, taken: dict[Tensor, Tensor]) -> None:
        for weight, gradient in taken.items():
            if weight.grad is None:
                weight.grad = gradient
            else:
                local(weight.grad).add_(local(gradient))

    def _norm(self) -> float:
        squares = ([piece @ piece] for gradient in self._gradients().values() for piece in _pieces(local(gradient)))
        return float(self._summed_over_ranks(squares, 1)[0] ** 0.5)

    def _halves_norms(
        self, early: dict[Tensor, Tensor], mean_squares: Mapping[Tensor, Tensor], clip: float
    ) -> Iterator[list[Tensor]]:
        for weight, gradient in self._gradients().items():
            early_half = early.get(weight, gradient)  # if only one half has a gradient, it may count as the first
            tensors = local(gradient), local(early_half), mean_squares[weight]
            for whole, first, mean_square in zip(*map(_pieces, tensors), strict=True):
                yield halves_norms(
                    first, whole - first, mean_square, clip, self._config.adam_betas[1], self._config.adam_epsilon
                )

    def _summed_over_ranks(self, rows: Iterable[list[Tensor]], columns: int) -> list[float]:
        """Add up each column in float64, because the noise estimate is a small difference between large sums."""
        table = [torch.zeros(columns, device=self._device), *map(torch.stack, rows)]
        totals = torch.stack(table).double().sum(dim=0)
        dist.all_reduce(totals)
        return totals.tolist()


def _rows_of(group: Group, index: int) -> list[Row]:
    """The gain is in units of the task's own reward, whatever the recipe makes of it for the advantages."""
    weights = advantage_weights([sample.reward for sample in group])
    rows = zip(group, advantages(group), weights, strict=True)
    return [Row(sample, advantage, index, weight) for sample, advantage, weight in rows if sample.loss_mask.any()]


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Split a tensor into flat views, small enough that a copy of one costs little memory."""
    return tensor.reshape(-1).split(SUMMED_AT_ONCE[tensor.device.type])
