"""Samples from the whole distribution. Top-p or top-k would give tokens probability 0, breaking importance weights."""

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK_TOKENS = 256


def draw_tokens(logits: Tensor, temperature: float, generator: torch.Generator) -> tuple[list[int], list[float]]:
    """Sample a token for each row, and return the tokens and their log-probabilities.

    It picks a block of the vocabulary and then a token in it, because one large `torch.multinomial` is slow on CPU.
    """
    if temperature == 0:
        return logits.argmax(dim=-1).tolist(), [0.0] * len(logits)
    chances = torch.softmax(logits if temperature == 1 else logits.float() / temperature, -1, dtype=torch.float32)
    if spare := -chances.shape[1] % BLOCK_TOKENS:
        chances = pad(chances, (0, spare))
    rows = torch.arange(len(logits), device=logits.device)
    blocks = chances.unflatten(1, (-1, BLOCK_TOKENS))
    block = _draw(blocks.sum(dim=-1), generator)
    tokens = block * BLOCK_TOKENS + _draw(blocks[rows, block], generator)
    return tokens.tolist(), chances[rows, tokens].log().tolist()


def _draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    return torch.multinomial(weights, 1, generator=generator)[:, 0]
