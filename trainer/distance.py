"""How far the model has moved from where it began: KL(start || now) in nats a token, with no second copy of the model.

Before the first step, `TrainerRank.mark_start` keeps a few of the first responses and, at some of their positions, a
weighted sample of the tokens that the starting weights might have chosen. Now and then `TrainerRank.kl_from` runs one
forward pass over those responses, and compares:

    KL = mean over positions of  sum over sampled tokens of  weight * (log p_start - log p_now)

That is unbiased however far the model has moved, and exactly 0 for the same weights. It sees only the contexts that the
starting weights reach. This module doesn't import torch, so the driver can use it; `distance_pass.py` has the passes.
"""

from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.batch import Batch, Group, has_gradient

FEWEST_RESPONSES = 16
MOST_RESPONSES = 64
MOST_TOKENS = 2**17
MOST_POSITIONS = 2048
EVERY_STEPS = 20
TRAINED_PER_MEASURED = 50
"""A token costs a third as much in a forward pass as in a step, so the readings add 1/150 to the trainer's work."""


class Response(NamedTuple):
    tokens: NDArray[np.int32]
    """The prompt and then the response."""
    compared: NDArray[np.bool_]
    """For each token of the response, whether the distributions that it was drawn from are compared."""


@dataclass(frozen=True)
class Start:
    """What is kept of the starting weights. Each array has a row for each compared position of the responses."""

    responses: list[Response]
    temperature: float
    choices: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    weights: NDArray[np.float32]

    def is_due(self, batch: Batch) -> bool:
        """Whether a reading follows this batch's step. They come half, a quarter, ... as often for small batches."""
        trained = sum(_distinct_tokens(group) for group in batch.groups if has_gradient(group))
        if not trained:
            return False
        measured = sum(len(response.tokens) for response in self.responses)
        every_steps = EVERY_STEPS
        while every_steps * trained < TRAINED_PER_MEASURED * measured:
            every_steps *= 2
        return (batch.version + 1) % every_steps == 0


def first_responses(batch: Batch) -> list[Response]:
    """Choose a response of each group, or more of few groups, and the positions in them that will be compared."""
    groups = [[segment for sample in group for segment in sample.segments()] for group in batch.groups]
    in_turn = [each for row in zip_longest(*groups) for each in row if each and each.loss_mask.any()]
    samples = in_turn[: min(max(len(batch.groups), FEWEST_RESPONSES), MOST_RESPONSES)]
    while len(samples) > 1 and sum(len(sample.tokens) for sample in samples) > MOST_TOKENS:
        samples.pop()
    if not samples:
        return []
    masks = [sample.loss_mask for sample in samples]
    generated = np.flatnonzero(np.concatenate(masks))
    ends = np.cumsum([len(mask) for mask in masks])
    # They are drawn at random, because a fixed stride could meet the same place in every response.
    chosen = np.random.default_rng(0).permutation(generated)[:MOST_POSITIONS]
    compared = np.split(np.isin(np.arange(ends[-1]), chosen), ends[:-1])
    return [Response(sample.tokens, mask) for sample, mask in zip(samples, compared, strict=True) if mask.any()]


def _distinct_tokens(group: Group) -> int:
    """The trainer computes a group's prompt once."""
    prompt = len(group[0].tokens) - len(group[0].loss_mask)
    return prompt + sum(len(sample.loss_mask) for sample in group)
