"""Draws tokens from the whole distribution: top-p or top-k would leave importance weights without a denominator."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_TOKENS = 256


def draw_tokens(logits: Tensor, temperature: float, generator: torch.Generator) -> tuple[list[int], list[float]]:
    """A token for each row, and its log-probability.

    It draws a block of the vocabulary and then a token in it, since `torch.multinomial` over all of it is slow on CPU.
    """
    chances = torch.softmax(logits if temperature == 1 else logits.float() / temperature, -1, dtype=torch.float32)
    if spare := -chances.shape[1] % BLOCK_TOKENS:
        chances = pad(chances, (0, spare))
    rows, blocks = torch.arange(len(logits), device=logits.device), chances.unflatten(1, (-1, BLOCK_TOKENS))
    block = _draw(blocks.sum(dim=-1), generator)
    tokens = block * BLOCK_TOKENS + _draw(blocks[rows, block], generator)
    return tokens.tolist(), chances[rows, tokens].log().tolist()


def _draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    return torch.multinomial(weights, 1, generator=generator)[:, 0]
