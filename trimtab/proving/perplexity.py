"""A model's perplexity on plain text, which shows what training has done to the rest of what it knew."""

import math
from typing import Any

import torch

from trimtab.errors import InputError

WINDOWS = 16
WINDOW_TOKENS = 256


@torch.inference_mode()
def perplexity(model: Any, tokenizer: Any, text: str) -> float:
    """It is measured on the text's first 4,096 tokens, in windows that each start afresh."""
    tokens = torch.tensor(tokenizer.encode(text, verbose=False)[: WINDOWS * WINDOW_TOKENS])
    width = min(WINDOW_TOKENS, getattr(model.config, "max_position_embeddings", WINDOW_TOKENS))
    windows = [window[None] for window in tokens.split(width) if len(window) > 1]
    if not windows:
        raise InputError("the text for the perplexity has fewer than two tokens")
    losses = [float(model(window, labels=window, use_cache=False).loss) * (window.numel() - 1) for window in windows]
    return math.exp(sum(losses) / (sum(map(torch.numel, windows)) - len(windows)))
