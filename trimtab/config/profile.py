"""The schema of a profile: the time and memory that one model needs on one kind of slot."""

from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from controller.model.costs import Costs
from controller.model.latency import LatencyCurve
from controller.section import Section
from trainer.updates import Updates
from trimtab.config.settings import load_settings, read_settings, validated
from trimtab.config.shipped import file_or_shipped
from trimtab.data.memory import ModelShape


class Decode(Section):
    base_ms: float = Field(ge=0, description="The fixed time of a decode step")
    per_sequence_ms: float = Field(ge=0, description="Added to it per running sequence")
    per_kv_token_ms: float = Field(ge=0, description="Added per token in the KV cache")
    knee_sequences: float = Field(0.0, ge=0, description="The batch size where decoding turns compute-bound")
    past_knee_ms: float = Field(0.0, ge=0, description="Added per sequence beyond `knee_sequences`")

    @classmethod
    def of(cls, curve: LatencyCurve) -> "Decode":
        return cls(
            base_ms=1e3 * curve.base_s,
            per_sequence_ms=1e3 * curve.per_sequence_s,
            per_kv_token_ms=1e3 * curve.per_kv_token_s,
            knee_sequences=curve.knee_sequences,
            past_knee_ms=1e3 * curve.past_knee_s,
        )

    def curve(self) -> LatencyCurve:
        return LatencyCurve(
            base_s=max(self.base_ms, 1e-6) / 1e3,
            per_sequence_s=self.per_sequence_ms / 1e3,
            per_kv_token_s=self.per_kv_token_ms / 1e3,
            knee_sequences=self.knee_sequences,
            past_knee_s=self.past_knee_ms / 1e3,
        )


class CurveFile(Section):
    format_version: Literal[1] = 1
    decode: Decode


class Memory(Section):
    """The GPU's memory and the model's shape, from which the trainer's and the sampler's memory are predicted."""

    gpu_gb: float = Field(gt=0)
    layers: int = Field(ge=1)
    hidden: int = Field(ge=1)
    heads: int = Field(ge=1)
    kv_heads: int = Field(ge=1)
    head_dim: int = Field(ge=1)
    intermediate: int = Field(ge=1)
    vocabulary: int = Field(ge=1)
    tied: bool = False
    experts: int = Field(1, ge=1)
    active_experts: int = Field(1, ge=1)
    lora_rank: int | None = Field(None, ge=1)
    activation_checkpointing: bool = True
    kl_term: bool = False
    """These two and `lora_rank` say what kind of training the profile's speed is for."""
    linked_gpus: int = Field(8, ge=1)
    """The most GPUs that NVLink joins."""

    @property
    def shape(self) -> ModelShape:
        return ModelShape(**self.model_dump(include={field.name for field in fields(ModelShape)}))


class Profile(Section):
    format_version: Literal[1] = 1
    gpus_per_slot: int = Field(1, ge=1, description="GPUs per slot; the other values are per slot")
    min_trainers: int = Field(1, ge=1, description="The fewest slots that hold the trainer's state")
    kv_capacity_tokens: int = Field(ge=1, description="A sampler's KV cache capacity")
    prefill_tokens_per_s: float = Field(gt=0, description="A sampler's prefill speed")
    train_tokens_per_s: float = Field(gt=0, description="A slot's training speed, in prompt and response tokens")
    train_base_s: float = Field(0.0, ge=0, description="The fixed time of a training step")
    train_sharding_s: float = Field(0.0, ge=0, description="Added to a step if several slots train")
    publish_s: float = Field(0.0, ge=0, description="The trainer's pause to send weights")
    load_s: float = Field(0.0, ge=0, description="A sampler's pause to load weights")
    transfer_s: float = Field(0.0, ge=0, description="The weights' time in transit, while both roles keep working")
    transport: Literal["broadcast", "object_store"] | None = Field(
        None, description="The transport that `publish_s` and `load_s` assume"
    )
    wake_s: float = Field(0.0, ge=0, description="The time to wake an engine, excluding `load_s`")
    sleep_s: float = Field(0.0, ge=0, description="An engine's time to hand over its rollouts and sleep")
    move_s: float = Field(0.0, ge=0, description="The trainer's pause to gain or lose slots")
    reward_s: float = Field(0.0, ge=0, description="The time from a group's last token to its scores")
    decode: Decode
    memory: Memory | None = None
    sources: dict[str, str] = Field({}, description="Where each value came from: fitted, published or assumed")

    def with_updates(self, updates: Updates) -> Self:
        """A profile's step has one update. Each further one has the fixed costs again, and reuse those of a token."""
        costs = {
            "train_tokens_per_s": self.train_tokens_per_s / updates.reuse,
            "train_base_s": self.train_base_s * updates.per_step,
            "train_sharding_s": self.train_sharding_s * updates.per_step,
        }
        return self.model_copy(update=costs)

    def costs(self) -> Costs:
        return Costs(
            latency=self.decode.curve(),
            prefill_token_s=1 / self.prefill_tokens_per_s,
            kv_capacity_tokens=self.kv_capacity_tokens,
            train_base_s=self.train_base_s,
            train_token_s=1 / self.train_tokens_per_s,
            train_sharding_s=self.train_sharding_s,
            publish_s=self.publish_s,
            load_s=self.load_s,
            lend_s=self.wake_s + self.transfer_s + self.load_s + self.sleep_s,
            reward_s=self.reward_s,
            move_s=self.move_s,
        )


def load_profile(given: str, base: Path = Path()) -> Profile:
    path = file_or_shipped(given, "profiles", base)
    return profile_from(read_settings(path), str(path), path.parent)


def profile_from(values: dict[str, Any], source: str, folder: Path) -> Profile:
    """Builds a profile. Its `base` may name a profile that supplies missing keys, and `decode` a curve's file."""
    values = dict(values)
    if isinstance(values.get("decode"), str):
        values["decode"] = load_settings(CurveFile, folder / values["decode"]).decode
    if "base" in values:
        base = load_settings(Profile, file_or_shipped(str(values.pop("base")), "profiles", folder))
        sources = base.sources | dict.fromkeys(values, "set by the user")
        memory = None if "min_trainers" in values else base.memory  # [memory] would overrule the user's min_trainers
        whole_sync = {"transfer_s": 0.0} if "load_s" in values else {}  # the user's pause may include the transfer
        values = base.model_dump() | {"sources": sources, "memory": memory} | whole_sync | values
    return validated(Profile, values, source)
