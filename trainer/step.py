"""Computes one rank's part of a batch's gradient, and measures gradient noise and importance weights on the way."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from trainer.config import StepConfig
from trainer.ess import WeightSums, sums_by_lag
from trainer.gain import GainTerms, gain_terms
from trainer.logprobs import token_logprobs
from trainer.loss import LossInputs, token_losses, token_weights
from trainer.noise import NoiseEstimate, halves_norms, noise_for_adam
from trainer.reference import Reference
from trainer.shards import local
from trainer.shares import Part, Row, Share
from trainer.team import ALONE, Team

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


class GradientPass:
    """Computes the batch's gradient and leaves it on the model. The result doesn't depend on the number of ranks."""

    def __init__(self, model: Any, share: Share, config: StepConfig, team: Team, reference: Reference | None) -> None:
        self._model = model
        self._device = model.device
        self._share = share
        self._batch = share.batch
        self._config = config
        self._team = team
        self._reference = reference
        self.drift = Drift(np.zeros((share.groups, len(GainTerms._fields))))

    def run(self, mean_squares: Mapping[Tensor, Tensor], max_norm: float) -> tuple[float, NoiseEstimate | None]:
        """Returns the gradient's norm, and the noise estimate if the batch asks for one.

        `mean_squares` has Adam's second moment for this rank's rows of each weight.
        """
        halves = self._share.parts
        self._accumulate(halves[0])
        if len(halves) == 1:
            return self._norm(), None
        early = self._take_gradients()
        self._accumulate(halves[1])
        self._add_back(early)
        norm = self._norm()
        sums = self._summed_over_ranks(self._halves_norms(early, mean_squares, max_norm / max(norm, max_norm)), 3)
        return norm, noise_for_adam([half.groups for half in halves], sums)

    def _accumulate(self, part: Part) -> None:
        for rows in part.passes:
            if rows:
                self._backward(rows)
            else:
                self._backward_nothing()

    def _backward(self, rows: list[Row]) -> None:
        samples = list(map(self._share.sample, rows))
        masks = [sample.loss_mask for sample in samples]
        counts = np.array([mask.sum() for mask in masks])
        sampled = np.concatenate([sample.logprobs[sample.loss_mask] for sample in samples])
        token_advantages = np.repeat(np.array([row.advantage for row in rows], dtype=np.float32), counts)

        logprobs, reference = self._logprobs([sample.tokens for sample in samples], masks, self._team)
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
        lengths = self._tensor(np.repeat(np.array([row.episode_tokens for row in rows], dtype=np.float32), counts))
        loss = (losses * token_weights(inputs.config, lengths, self._share.loss_tokens, self._share.sequences)).sum()
        (loss * dist.get_world_size()).backward()  # FSDP averages over ranks, and we want their sum
        if self._team.place:  # the team's first member has the same log-probabilities, and counts them
            return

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
        (self._logprobs([np.zeros(2, np.int32)], [np.ones(1, np.bool_)], ALONE)[0].sum() * 0).backward()

    def _logprobs(
        self, sequences: list[np.ndarray], masks: list[np.ndarray], team: Team
    ) -> tuple[Tensor, Tensor | None]:
        """The trainer's and the reference's. The reference goes first, while no activations take up memory."""
        reference = None
        if self._reference:
            with self._reference.model() as model:
                reference = token_logprobs(model, sequences, masks, self._config.temperature, team)
        return token_logprobs(self._model, sequences, masks, self._config.temperature, team), reference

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


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Split a tensor into flat views, small enough that a copy of one costs little memory."""
    return tensor.reshape(-1).split(SUMMED_AT_ONCE[tensor.device.type])
