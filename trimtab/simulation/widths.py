"""Predicts a profile for wider slots, whose samplers are tensor-parallel over more GPUs of one NVLink node.

The decode terms follow public measurements of Qwen3-32B on vLLM, at widths of 2, 4 and 8 H100s
(ai-dynamo/aiconfigurator, Apache-2.0). That other models and GPUs scale in the same way is an assumption.
"""

import math

from trimtab.config.profile import Profile
from trimtab.data.memory import kv_capacity_tokens

WIDTHS = (1, 2, 4, 8)
LAYER_MS = 0.07
"""The part of a layer's time that more GPUs don't shorten, such as its kernel launches and its two all-reduces."""
SEQUENCE_MS = 0.06
"""The time that a sequence adds, which was the same at every width. A profile fitted to one workload may hide it."""
PREFILL_GAIN = 1.7
"""The assumed gain in prefill from each doubling."""
ASSUMED = "assumed: scaled from a width of {}, as Qwen3-32B's public latencies scale (ai-dynamo/aiconfigurator)"


def widths_of(profile: Profile) -> list[int]:
    """The widths that the profile can be predicted for, starting with its own."""
    own = profile.gpus_per_slot
    memory = profile.memory
    if memory is None:
        return [own]
    shares_heads = (each for each in WIDTHS if not memory.heads % each and not memory.kv_heads % each)
    return [own, *(each for each in shares_heads if own < each <= memory.linked_gpus)]


def widened(profile: Profile, width: int) -> Profile:
    """`width` must be one of `widths_of(profile)`."""
    own = profile.gpus_per_slot
    memory = profile.memory
    decode = profile.decode
    if width == own or memory is None:
        return profile
    factor = width / own
    fixed_ms = min(decode.base_ms, LAYER_MS * memory.layers)
    before, after = (kv_capacity_tokens(memory.shape, 1e9 * memory.gpu_gb, each) for each in (own, width))
    terms = {
        "base_ms": fixed_ms + (decode.base_ms - fixed_ms) / factor,
        "per_sequence_ms": max(decode.per_sequence_ms, SEQUENCE_MS),
        "per_kv_token_ms": decode.per_kv_token_ms / factor,
    }
    scaled = {
        "decode": decode.model_copy(update=terms),
        "prefill_tokens_per_s": profile.prefill_tokens_per_s * PREFILL_GAIN ** math.log2(factor),
        "kv_capacity_tokens": round(profile.kv_capacity_tokens * (after / before if before else factor)),
        "train_tokens_per_s": profile.train_tokens_per_s * factor,
        "min_trainers": math.ceil(profile.min_trainers / factor),
    }
    sources = dict.fromkeys(scaled, f"assumed: scaled from a width of {own}") | {"decode": ASSUMED.format(own)}
    return profile.model_copy(update=scaled | {"gpus_per_slot": width, "sources": profile.sources | sources})
