"""Predicts each role's memory on one device, from the model's config alone. Sizes are in bytes."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

WEIGHT_BYTES = 2
ENGINE_SHARE = 0.9
ENGINE_OVERHEAD_BYTES = 3e9
SLEEPING_ENGINE_BYTES = 7e9
"""The memory that a sleeping vLLM kept, in one report. It also covers the CUDA contexts and NCCL's buffers."""
USABLE_SHARE = 0.97
MOST_RANKS = 2**14

Budget = dict[str, float]
"""Bytes by what they are used for. They add up to the peak."""


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a Llama-like decoder with gated feed-forward layers, either dense or a mixture of experts."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int
    tied: bool = False
    experts: int = 1
    active_experts: int = 1

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.embedding_parameters + self.layers * self.layer_parameters(self.experts)

    @property
    def active_parameters(self) -> int:
        """The number of parameters that one token passes through."""
        return self.embedding_parameters + self.layers * self.layer_parameters(self.active_experts)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim * WEIGHT_BYTES

    @property
    def attention_width(self) -> int:
        """The total width of the queries, keys, values and attention outputs."""
        return 2 * self.head_dim * (self.heads + self.kv_heads)

    def layer_parameters(self, experts: int) -> int:
        return self.hidden * (self.attention_width + 3 * experts * self.intermediate)

    def adapter_parameters(self, rank: int) -> int:
        return self.layers * rank * (7 * self.hidden + self.attention_width + 3 * self.intermediate)


def shape_of(config: Mapping[str, Any]) -> ModelShape:
    """Read the shape from a `transformers` config. Raises KeyError if the model is not Llama-like."""
    merged = {**config, **(config.get("text_config") or {})}
    text = {key: value for key, value in merged.items() if value is not None}
    hidden = int(text["hidden_size"])
    heads = int(text["num_attention_heads"])
    experts = text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts") or 1
    expert_width = text.get("moe_intermediate_size") if experts > 1 else None
    return ModelShape(
        layers=int(text["num_hidden_layers"]),
        hidden=hidden,
        heads=heads,
        kv_heads=text.get("num_key_value_heads", heads),
        head_dim=text.get("head_dim", hidden // heads),
        intermediate=expert_width or text["intermediate_size"],
        vocabulary=text["vocab_size"],
        tied=bool(text.get("tie_word_embeddings")),
        experts=experts,
        active_experts=min(experts, text.get("num_experts_per_tok", 1)),
    )


@dataclass(frozen=True)
class Training:
    tokens: int
    """The tokens in the largest micro-batch."""
    compute_bytes: int = WEIGHT_BYTES
    checkpointing: bool = True
    lora_rank: int | None = None
    on_gpu: bool = True
    reference: bool = False
    """Whether the loss has a KL term. Under LoRA its reference is the frozen model, which is counted anyway."""


def trainer_budget(shape: ModelShape, training: Training, ranks: int) -> Budget:
    """One rank's peak memory. It comes as a backward pass starts, or as it ends with the embeddings' gradient."""
    size = training.compute_bytes
    if training.lora_rank:
        trained = shape.adapter_parameters(training.lora_rank)
        trained_embeddings = 0
        frozen = shape.parameters
    else:
        trained = shape.parameters
        trained_embeddings = shape.embedding_parameters
        frozen = 0
    gathered_layers = 2 if training.on_gpu or training.checkpointing else shape.layers
    gathered = shape.embedding_parameters + gathered_layers * shape.layer_parameters(shape.experts)
    at_start = training.tokens * _activation_bytes_per_token(shape, training)
    at_end = (size + 4 + 4 / ranks) * trained_embeddings

    budget: Budget = {}
    if training.reference and not training.lora_rank:
        budget["reference model"] = size * shape.parameters / ranks
    budget["weights and Adam"] = (12 * trained + size * frozen) / ranks
    budget["gradients"] = 8 * trained / ranks  # half of it is the copy that measures gradient noise
    budget["gathered layers"] = size * gathered
    budget["activations"] = max(at_start, at_end)
    if training.on_gpu:
        budget["sleeping engine"] = SLEEPING_ENGINE_BYTES
    return budget


def _activation_bytes_per_token(shape: ModelShape, training: Training) -> int:
    size = training.compute_bytes
    # A layer saves two norms' float32 inputs and results, the attention's operands, and four MLP activations.
    mlp_width = 4 * shape.active_experts * shape.intermediate
    layer = 4 * (2 + size) * shape.hidden + size * (shape.attention_width + mlp_width)
    logits = 2 * size * shape.vocabulary
    if training.checkpointing:
        return shape.layers * size * shape.hidden + max(layer, logits)
    return shape.layers * layer + logits


def sampler_budget(shape: ModelShape, engine_bytes: float, devices: int, compute_bytes: int = WEIGHT_BYTES) -> Budget:
    """An engine's memory on one GPU. The KV cache gets what is left, which is negative if the weights don't fit."""
    weights = compute_bytes * shape.parameters / devices
    cache = engine_bytes - weights - ENGINE_OVERHEAD_BYTES
    return {"weights": weights, "KV cache": cache, "engine": ENGINE_OVERHEAD_BYTES}


def kv_capacity_tokens(shape: ModelShape, device_bytes: float, devices: int) -> int:
    """The number of tokens that fit in an engine's KV cache, or zero if the weights alone don't fit."""
    cache = devices * sampler_budget(shape, ENGINE_SHARE * device_bytes, devices)["KV cache"]
    return max(0, int(cache / shape.kv_bytes_per_token))


def fewest_ranks(shape: ModelShape, training: Training, device_bytes: float, beside_bytes: float = 0.0) -> int | None:
    """The fewest ranks whose memory fits, or None. The weights and Adam must also fit next to `beside_bytes`."""

    def fits(ranks: int) -> bool:
        budget = trainer_budget(shape, training, ranks)
        resting = budget["weights and Adam"] + budget.get("reference model", 0)
        return max(sum(budget.values()), resting + beside_bytes) <= USABLE_SHARE * device_bytes

    return bisect_left(range(MOST_RANKS), True, lo=1, key=fits) if fits(MOST_RANKS) else None
