"""The built-in losses and the KL term.

A loss gives a value for each token, and knows nothing of how the batch is divided. `token_weights` then weighs the
tokens by figures of the whole batch, so the gradient is the same with any packing and on any number of ranks.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.config import LossConfig

LARGEST_LOG_RATIO = 20.0
"""A larger log-ratio is cut to this, so that no ratio overflows."""
MASKED = "masked"
"""The metric by which a loss marks the tokens that it gives no gradient."""


@dataclass(frozen=True)
class LossInputs:
    """Some whole responses, end to end. Each tensor has one entry for each token that the loss applies to."""

    logprobs: Tensor
    """The trainer's log-probabilities. Only these have a gradient."""
    sampler_logprobs: Tensor
    advantages: Tensor
    sequences: Tensor
    """The number of the response that each token is in, counting from 0."""
    config: LossConfig
    reference_logprobs: Tensor | None = None
    """The reference model's log-probabilities, if the job has a KL term."""

    def sequence_sum(self, values: Tensor) -> Tensor:
        """Give each token the sum of these values over its response."""
        return values.new_zeros(len(values)).index_add(0, self.sequences, values)[self.sequences]

    def sequence_mean(self, values: Tensor) -> Tensor:
        return self.sequence_sum(values) / self.sequence_sum(torch.ones_like(values))


Metrics = Mapping[str, Tensor]
Loss = Callable[[LossInputs], Tensor | tuple[Tensor, Metrics]]
"""Returns each token's loss, and perhaps some metrics, which also have a value for each token."""


class BadLoss(Exception):
    """A mistake in what a user's loss returns."""


def trust_region(inputs: LossInputs) -> tuple[Tensor, Metrics]:
    """`-min(p/q, c) * A * log p` for the tokens in the trust region. `p` is the trainer's, `q` the sampler's.

    No gradient flows through the weight, so a token whose weight is truncated still contributes. A token leaves the
    trust region once its probability has moved by more than `trust_region` in the direction of its advantage. PPO's
    clip on `p/q` would instead mask rare tokens, whose ratios swing most under lag although little probability moves.
    """
    moved = (inputs.logprobs.detach().exp() - inputs.sampler_logprobs.exp()) * inputs.advantages.sign()
    inside = moved <= inputs.config.trust_region
    return -_truncated_weights(inputs) * inputs.advantages * inside * inputs.logprobs, {MASKED: ~inside}


def clip(inputs: LossInputs) -> tuple[Tensor, Metrics]:
    """PPO's `-min(r A, clip(r) A)`. With `dual_clip`, a negative advantage is also cut off at that ratio."""
    config = inputs.config
    ratios = _ratios(inputs)
    plain = ratios * inputs.advantages
    gains = torch.minimum(plain, ratios.clamp(1 - config.clip_low, 1 + config.clip_high) * inputs.advantages)
    if config.dual_clip:
        gains = torch.where(inputs.advantages < 0, gains.maximum(config.dual_clip * inputs.advantages), gains)
    return -gains * _lag_weights(inputs), {MASKED: gains != plain}


def cispo(inputs: LossInputs) -> tuple[Tensor, Metrics]:
    """`-clip(r) A log p`, with no gradient through `r`. So a token whose ratio is clipped still contributes."""
    weights = _ratios(inputs).detach().clamp(1 - inputs.config.clip_low, 1 + inputs.config.clip_high)
    return -weights * _lag_weights(inputs) * inputs.advantages * inputs.logprobs, {}


BUILT_IN: dict[str, Loss] = {each.__name__: each for each in (trust_region, clip, cispo)}


def token_losses(inputs: LossInputs) -> tuple[Tensor, Metrics]:
    """Each token's loss under the job's settings, with the KL term."""
    config = inputs.config
    loss: Loss = BUILT_IN[config.function] if isinstance(config.function, str) else config.function
    result = loss(inputs)
    losses, metrics = result if isinstance(result, tuple) else (result, {})
    _require_each_token("its loss", losses, inputs)
    for name, values in metrics.items():
        _require_each_token(f"the metric {name!r}", values, inputs)
    if not losses.requires_grad:
        raise BadLoss("its loss has no gradient; compute it from inputs.logprobs")
    if inputs.reference_logprobs is None:
        return losses, metrics
    gaps = (inputs.reference_logprobs - inputs.logprobs).clamp(max=LARGEST_LOG_RATIO)
    divergences = gaps.exp() - gaps - 1  # Schulman's k3
    weights = _log_ratios(inputs).clamp(max=LARGEST_LOG_RATIO).exp() if config.kl_weighted else 1.0
    return losses + config.kl_coef * weights * divergences, {**metrics, "reference_kl": divergences}


def token_weights(
    config: LossConfig, episode_tokens: Tensor, batch_tokens: int, batch_sequences: int
) -> Tensor | float:
    """What each token's loss is multiplied by, before all the tokens of the batch are summed.

    `episode_tokens` gives each token the length of its response, or of all the segments of its episode.
    """
    if config.aggregation == "tokens":
        return 1 / batch_tokens
    if config.aggregation == "max_tokens":
        return 1 / (batch_sequences * config.max_tokens)
    return 1 / (batch_sequences * episode_tokens)


def _require_each_token(name: str, values: object, inputs: LossInputs) -> None:
    if not isinstance(values, Tensor) or values.shape != inputs.logprobs.shape:
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"{values!r:.50}"
        raise BadLoss(f"{name} should be a tensor with a value for each of {len(inputs.logprobs)} tokens; got {found}")


def _log_ratios(inputs: LossInputs) -> Tensor:
    against_sampler = inputs.config.ratio_against == "sampler"
    return inputs.logprobs - (inputs.sampler_logprobs if against_sampler else inputs.logprobs.detach())


def _ratios(inputs: LossInputs) -> Tensor:
    log_ratios = _log_ratios(inputs)
    if inputs.config.ratio == "sequence_mean":
        log_ratios = inputs.sequence_mean(log_ratios)
    elif inputs.config.ratio != "token":
        log_ratios = inputs.sequence_sum(log_ratios)
    return log_ratios.clamp(max=LARGEST_LOG_RATIO).exp()


def _lag_weights(inputs: LossInputs) -> Tensor | float:
    """A ratio against the trainer's own weights leaves the lag out, so a weight has to correct for it."""
    return 1.0 if inputs.config.ratio_against == "sampler" else _truncated_weights(inputs)


def _truncated_weights(inputs: LossInputs) -> Tensor:
    log_weights = inputs.logprobs.detach() - inputs.sampler_logprobs
    return log_weights.clamp(max=math.log(inputs.config.max_importance_weight)).exp()
