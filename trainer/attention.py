"""Causal attention for the last tokens of each row, by whichever way is fastest on the device."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

MOST_PLAIN_KEYS = 512
"""Plain attention keeps a weight for every pair of tokens, which outgrows the other activations beyond this."""


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Each is [rows, heads, tokens, dim]. Keys and values may have fewer heads, and more tokens."""
    if queries.is_cpu and queries.dtype == torch.bfloat16 and keys.shape[2] <= MOST_PLAIN_KEYS:
        return _plain(queries, keys, values, scale)
    causal = causal_lower_right(queries.shape[2], keys.shape[2])
    return scaled_dot_product_attention(queries, keys, values, causal, scale=scale, enable_gqa=True)


def _plain(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """On CPU, torch's fused kernel gains nothing from bfloat16, and its matrix products are four times as fast."""
    (rows, heads, length, dim), (_, key_heads, width, _) = queries.shape, keys.shape
    future = queries.new_full((length, width), -torch.inf).triu(width - length + 1).repeat(heads // key_heads, 1)
    # What all keys have in common changes no weight, but can be so large that bfloat16 scores keep nothing else.
    keys = keys - keys.detach().mean(dim=2, keepdim=True)
    scores = (queries * scale).reshape(rows, key_heads, -1, dim) @ keys.transpose(2, 3)
    return (torch.softmax(scores.add_(future), dim=-1) @ values).view(rows, heads, length, -1)
