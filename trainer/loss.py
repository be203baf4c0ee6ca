"""A policy-gradient loss that stays sound when the samples come from older weights."""

import math

import torch
from torch import Tensor

from trainer.config import LossConfig


def summed_loss(logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
    """`-sum(min(p/q, c) * A * log p)` over the tokens in the trust region. `p` is the trainer's, `q` the sampler's.

    No gradient flows through the weight, so a token whose weight is truncated still contributes. A token leaves the
    trust region once its probability has moved by more than `trust_region` in the direction of its advantage. PPO's
    clip on `p/q` would instead mask rare tokens, whose ratios swing most under lag although little probability moves.
    """
    with torch.no_grad():
        weights = (logprobs - sampler_logprobs).clamp(max=math.log(config.max_importance_weight)).exp()
        coefficients = weights * advantages * in_trust_region(logprobs, sampler_logprobs, advantages, config)
    return -(coefficients * logprobs).sum()


def in_trust_region(logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, config: LossConfig) -> Tensor:
    return (logprobs.exp() - sampler_logprobs.exp()) * advantages.sign() <= config.trust_region
