"""The trainer's settings. This module doesn't import torch, so the driver can use it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
LARGEST_GAP = {"bfloat16": 0.1, "float32": 1e-3}
"""The largest mean gap between both roles' log-probabilities that a check puts down to rounding."""
FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
"""The models whose layers compute just what those of `fused.py` do."""


def can_fuse(model_config: Mapping[str, Any]) -> bool:
    """Whether `fused.py` takes this model. The memory budget asks too, so it goes by the config alone."""
    kinds = model_config.get("layer_types")
    has_window = model_config.get("sliding_window") and model_config.get("use_sliding_window", True)
    is_plain = set(kinds) == {"full_attention"} if kinds else not has_window
    is_gated_by_silu = model_config.get("hidden_act", "silu") == "silu"
    return model_config.get("model_type") in FUSED_FAMILIES and is_gated_by_silu and is_plain


@dataclass(frozen=True)
class LossConfig:
    max_importance_weight: float = 2.0
    trust_region: float = 0.2
    function: str | Callable[..., Any] = "trust_region"
    """The name of a built-in loss, or the user's own function. The job's `[algorithm]` section describes the rest."""
    ratio: str = "token"
    ratio_against: str = "sampler"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    aggregation: str = "tokens"
    max_tokens: int = 1
    kl_coef: float = 0.0
    kl_weighted: bool = True


@dataclass(frozen=True)
class StepConfig:
    temperature: float = 1.0
    micro_batch_tokens: int = 4096
    loss: LossConfig = field(default_factory=LossConfig)
    seed: int = 0
    adam_betas: tuple[float, float] = ADAM_BETAS
    adam_epsilon: float = ADAM_EPSILON
    context_parallel: int = 1
    """The ranks of a team, which share each pass. `micro_batch_tokens` is for one of them."""


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    start: str | None = None
    """The folder of an adapter to start from. Only the layers that it has are adapted."""


@dataclass(frozen=True)
class TrainerConfig:
    model: str
    device: str
    dtype: str
    """The dtype of the forward and backward passes. Trained weights, gradients and Adam's state are always float32."""
    step: StepConfig = field(default_factory=StepConfig)
    max_grad_norm: float = 1.0
    weight_decay: float = 0.0
    timeout_s: float = 1800.0
    activation_checkpointing: bool = False
    lora: Lora | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """Values that replace those in the model's config."""
    compile: bool | None = None
    """By default, layers that `fused.py` knows are fused on CUDA, and no others are compiled."""
