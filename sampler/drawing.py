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


def likeliest(logits: Tensor, temperature: float, top_p: float, top_k: int | None) -> Tensor:
    """Rule out all but the `top_k` likeliest tokens, and then all but those that make up `top_p` of what is left."""
    if temperature == 0 or (top_p == 1 and not top_k):
        return logits
    best, tokens = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    chances = torch.softmax(best.float() / temperature, -1)
    best = best.masked_fill(chances.cumsum(-1) - chances >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter(1, tokens, best)


def _draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    return torch.multinomial(weights, 1, generator=generator)[:, 0]
