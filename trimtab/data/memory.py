"""Predicts each role's memory on one device, from the model's config alone. Sizes are in bytes."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.config import can_fuse

WEIGHT_BYTES = 2
ENGINE_SHARE = 0.9
ENGINE_OVERHEAD_BYTES = 3e9
SLEEPING_ENGINE_BYTES = 7e9
"""The memory that a sleeping vLLM kept, in one report. It also covers the CUDA contexts and NCCL's buffers."""
USABLE_SHARE = 0.97
WORKSPACE_BYTES = 0.3e9
"""The float32 chunks of logits, and the like."""
SMALLEST_BUCKET = 2**26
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
    family: str = ""
    fusable: bool = False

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
        family=text.get("model_type", ""),
        fusable=can_fuse(config),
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
    team: int = 1
    """The ranks that share a pass. `tokens` is one rank's part of it."""
    fused: bool = False


def trainer_budget(shape: ModelShape, training: Training, ranks: int) -> Budget:
    """One rank's peak memory. `benchmarks/rehearsal.py` checks it against the real trainer."""
    size = training.compute_bytes
    trained = shape.adapter_parameters(training.lora_rank) if training.lora_rank else shape.parameters
    frozen = shape.parameters if training.lora_rank else 0
    budget: Budget = {}
    if training.reference and not training.lora_rank:
        budget["reference model"] = size * shape.parameters / ranks
    budget["weights and Adam"] = (12 * trained + size * frozen) / ranks
    budget["gradients"] = 8 * trained / ranks  # half of it is the copy that measures gradient noise
    budget["gathered layers"], budget["activations"] = max(_moments_of_a_pass(shape, training, ranks), key=sum)
    if training.on_gpu:
        budget["activations"] += WORKSPACE_BYTES
        budget["sleeping engine"] = SLEEPING_ENGINE_BYTES
    return budget


def _moments_of_a_pass(shape: ModelShape, training: Training, ranks: int) -> list[tuple[float, float]]:
    """The whole weights and gradients that a rank holds, and its activations, at each moment of a possible peak."""
    size = training.compute_bytes
    embeddings = shape.embedding_parameters
    head = shape.vocabulary * shape.hidden
    layer = shape.layer_parameters(shape.experts)
    keeps_layers = not (training.on_gpu or training.checkpointing)
    gathered = size * (embeddings + (shape.layers if keeps_layers else 0) * layer)
    in_a_layer = _saved_bytes_per_token(shape, training)
    kept = (shape.layers + 2) * size * shape.hidden if training.checkpointing else shape.layers * in_a_layer
    recomputed = in_a_layer if training.checkpointing else 0
    mlp_gradients = 2 * size * shape.active_experts * shape.intermediate

    # The logits and their gradient.
    moments = [(float(gathered), float(training.tokens * (kept + 2 * size * shape.vocabulary)))]
    # The last layers. One is gathered, the next is on its way, and the one before sends its float32 gradient.
    gradients = 0 if training.lora_rank else size * head + (size + 4) * layer
    moments.append((gathered + 2 * size * layer + gradients, training.tokens * (kept + recomputed + mlp_gradients)))
    if not training.lora_rank:  # the embeddings' gradient is sent, or they are gathered in float32 to be saved
        moments.append((max((4 + max(size, 4 / ranks)) * embeddings, 8 * head), 0))
    return moments


def _saved_bytes_per_token(shape: ModelShape, training: Training) -> int:
    """What one layer keeps for its backward pass."""
    size = training.compute_bytes
    mlp_width = shape.active_experts * shape.intermediate
    attention_width = shape.attention_width * (2 if training.team > 1 else 1)  # a team has it by tokens and by heads
    normed_heads = shape.attention_width // 2 if shape.family.startswith("qwen3") else 0
    if training.fused:
        return size * (4 * shape.hidden + normed_heads + attention_width + (3 if shape.experts == 1 else 4) * mlp_width)
    # A norm keeps its input in float32 too.
    return 4 * (2 + size) * shape.hidden + (4 + size) * normed_heads + size * (attention_width + 4 * mlp_width)


def sampler_budget(shape: ModelShape, engine_bytes: float, devices: int, compute_bytes: int = WEIGHT_BYTES) -> Budget:
    """An engine's memory on one GPU. The KV cache gets what is left, which is negative if the weights don't fit.

    A weight load comes on top of the engine's share. It holds the largest weight as it arrives and as a whole, and a
    tensor-parallel worker takes a third copy.
    """
    weights = compute_bytes * shape.parameters / devices
    cache = engine_bytes - weights - ENGINE_OVERHEAD_BYTES
    largest = max(shape.hidden * max(shape.vocabulary, 2 * shape.experts * shape.intermediate), SMALLEST_BUCKET)
    load = (2 if devices == 1 else 3) * compute_bytes * (largest + shape.hidden * shape.heads * shape.head_dim)
    return {"weights": weights, "KV cache": cache, "engine": ENGINE_OVERHEAD_BYTES, "weight load": load}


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

    return bisect_left(range(MOST_RANKS), True, lo=training.team, key=fits) if fits(MOST_RANKS) else None
