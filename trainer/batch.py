"""The input and the result of a training step. This module doesn't import torch, so the driver can use it."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.advantages import centered
from trainer.ess import WeightSums
from trainer.gain import Gain
from trainer.noise import NoiseEstimate


@dataclass(frozen=True, slots=True)
class Sample:
    """A scored rollout. `tokens` is the prompt and then the response; the other arrays cover the response."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    reward: float
    advantage: float | None = None
    """If it is None, it is the reward less the group's mean."""
    needs_pass: bool = False
    """Whether the loss has a gradient even where the advantage is zero, as it has with a KL term."""
    breaks: tuple[int, ...] = ()
    """An episode may be several sequences, end to end. This is where in the response each later one's prompt begins."""

    def segments(self) -> "list[Sample]":
        """Each sequence as a sample of its own."""
        if not self.breaks:
            return [self]
        prompt = len(self.tokens) - len(self.loss_mask)
        segments = []
        for start, end in pairwise((0, *self.breaks, len(self.loss_mask))):
            response = slice(start + int(self.loss_mask[start:end].argmax()), end)
            arrays = {name: getattr(self, name)[response] for name in ARRAYS[1:]}
            segments.append(
                replace(self, tokens=self.tokens[start and prompt + start : prompt + end], breaks=(), **arrays)
            )
        return segments


Group = list[Sample]
ARRAYS = ("tokens", "logprobs", "versions", "loss_mask")


def has_gradient(group: Group) -> bool:
    """Whether the group has a gradient. If it has none, its passes are skipped."""
    pairs = zip(group, advantages(group), strict=True)
    return any((advantage or sample.needs_pass) and sample.loss_mask.any() for sample, advantage in pairs)


def longest_sequence(group: Group) -> int:
    """The most tokens that one pass must hold for this group, which is none if it is skipped."""
    return max(len(each.tokens) for sample in group for each in sample.segments()) if has_gradient(group) else 0


def advantages(group: Group) -> list[float]:
    given = [sample.advantage for sample in group if sample.advantage is not None]
    return given or centered([sample.reward for sample in group])


@dataclass(frozen=True)
class Batch:
    groups: list[Group]
    version: int
    """The version of the weights that this step starts from."""
    learning_rate: float
    measure_noise: bool = True
    micro_batch_tokens: int | None = None
    """If set, it overrides the configured `micro_batch_tokens`."""
    growth: float = 1.0
    """The batch size that the controller set for this step, as a multiple of the step before's."""

    @property
    def groups_with_advantage(self) -> int:
        """The groups in which the reward gives a gradient. Under a KL term the others have one too."""
        return sum(any(advantages(group)) and has_gradient(group) for group in self.groups)

    @property
    def entropy(self) -> float | None:
        """The sampler's entropy in nats a token, estimated from the tokens that it chose. Skipped groups count too."""
        logprobs = np.concatenate([[], *(each.logprobs[each.loss_mask] for group in self.groups for each in group)])
        return -float(logprobs.mean()) if len(logprobs) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the batch as a few long arrays, which is faster than four short arrays for each rollout."""
        samples = [sample for group in self.groups for sample in group]
        columns = [[getattr(sample, name) for sample in samples] for name in ARRAYS]
        joined = [(np.concatenate(column or [[]]), list(map(len, column))) for column in columns]
        scalars = [
            [(each.reward, each.advantage, each.needs_pass, each.breaks) for each in group] for group in self.groups
        ]
        return _unpacked, (joined, scalars, {key: value for key, value in vars(self).items() if key != "groups"})


def _unpacked(
    joined: list[tuple[NDArray[Any], list[int]]],
    scalars: list[list[tuple[float, float | None, bool, tuple[int, ...]]]],
    rest: dict[str, Any],
) -> Batch:
    columns = [[whole[start:end] for start, end in pairwise(accumulate(sizes, initial=0))] for whole, sizes in joined]
    arrays = zip(*columns, strict=True)
    groups = [[Sample(*next(arrays), *values) for values in group] for group in scalars]  # type: ignore[call-arg]
    return Batch(groups, **rest)


class OutOfMemory(Exception):
    """A step ran out of memory. The weights and Adam's state are intact, but the ranks must form a new group."""


@dataclass(frozen=True)
class StepResult:
    updated: bool
    """False if the update was skipped, because no group had advantages or the gradient wasn't finite."""
    grad_norm: float
    computed_tokens: int
    """Prompt and response tokens of the groups that weren't skipped."""
    token_weights: dict[int, WeightSums]
    """Sums of the untruncated importance weights, by the token's lag."""
    sequence_ess: float | None
    logprob_gap: float | None
    """Mean absolute difference between the trainer's log-probabilities and the sampler's."""
    noise: NoiseEstimate | None
    on_policy_gap: float | None = None
    """`logprob_gap` over the responses that these very weights sampled, where only rounding should cause one."""
    masked_share: float | None = None
    """The share of the tokens that were clipped or had left the trust region, and so gave no gradient."""
    truncated_share: float | None = None
    """The share of the tokens whose importance weight was cut to `max_importance_weight`."""
    loss_metrics: dict[str, float] = field(default_factory=dict)
    """The mean over tokens of each further metric that the loss returned."""
    gain: Gain | None = None
    """What the steps before this one gained, as this batch's stale tokens show it."""
    refused_updates: int = 0
    """How many updates were not applied because their gradient wasn't finite."""
