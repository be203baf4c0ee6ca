"""Causal attention for the last tokens of each row, by the fastest method for the device."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

MOST_UNFUSED_KEYS = 512
"""Unfused attention stores a weight for each pair of tokens. With more keys, these outgrow the other activations."""


def attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attend causally. Tensors are [rows, heads, tokens, dim]; keys and values may have fewer heads and more tokens."""
    if queries.is_cpu and queries.dtype == torch.bfloat16 and keys.shape[2] <= MOST_UNFUSED_KEYS:
        return _unfused(queries, keys, values, scale)
    if queries.shape[2] == keys.shape[2]:
        return scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
    causal = causal_lower_right(1, 1)  # with the real lengths it would reserve host memory for each pair of tokens
    causal.seq_len_q, causal.seq_len_kv = queries.shape[2], keys.shape[2]
    return scaled_dot_product_attention(queries, keys, values, causal, scale=scale, enable_gqa=True)


def _unfused(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attention as matrix products, which in bfloat16 on CPU are four times as fast as torch's fused kernel."""
    rows, heads, length, dim = queries.shape
    _, key_heads, width, _ = keys.shape
    future = queries.new_full((length, width), -torch.inf).triu(width - length + 1).repeat(heads // key_heads, 1)
    # Softmax ignores an offset shared by all keys. Remove it, as it can be large enough to swamp bfloat16 scores.
    keys = keys - keys.detach().mean(dim=2, keepdim=True)
    scores = (queries * scale).reshape(rows, key_heads, -1, dim) @ keys.transpose(2, 3)
    return (torch.softmax(scores.add_(future), dim=-1) @ values).view(rows, heads, length, -1)
