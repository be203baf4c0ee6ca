"""Decode attention for bfloat16 on CPU, where torch's matrix products are twice as fast as its fused kernel."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sampler.internals import attention_implementation

NAME = "cpu_decode"
BEYOND_SOFTMAX = ("softcap", "position_bias", "s_aux")


def use_where_faster(model: Any) -> None:
    is_faster = model.device.type == "cpu" and model.dtype == torch.bfloat16
    if is_faster and model.is_backend_compatible() and attention_implementation(model) == "sdpa":
        model.set_attn_implementation(NAME)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    rows, heads, tokens, dim = query.shape
    key_heads = key.shape[1]
    if tokens > 1 or any(options.get(name) is not None for name in BEYOND_SOFTMAX):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # Softmax ignores an offset shared by all keys. Remove it, as it can be large enough to swamp bfloat16 scores.
    key = key - key[:, :, -1:]
    query = query.reshape(rows, key_heads, -1, dim) * (options.get("scaling") or dim**-0.5)
    scores = query @ key.transpose(2, 3)
    if attention_mask is not None:
        scores = torch.where(attention_mask, scores, -torch.inf)
    return (torch.softmax(scores, dim=-1) @ value.contiguous()).view(rows, 1, heads, -1), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
