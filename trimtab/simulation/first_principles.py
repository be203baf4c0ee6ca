"""Derives a profile for any model on a named GPU, from the model's config and the GPU's data sheet.

The efficiencies are chosen so that these formulas reproduce the fitted `h100-qwen3-8b` profile. Every derived value is
an assumption, until `trimtab calibrate` replaces it with a measurement.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import Field

from controller.section import Section
from trimtab.config.gpus import GPUS, GpuName
from trimtab.config.profile import Decode, Memory, Profile
from trimtab.data.memory import WEIGHT_BYTES, kv_capacity_tokens, shape_of
from trimtab.data.text import read_text
from trimtab.errors import InputError

WEIGHT_READ_EFFICIENCY = 0.63
KV_READ_EFFICIENCY = 0.9
DECODE_COMPUTE_EFFICIENCY = 0.25
PREFILL_EFFICIENCY = 0.68
TRAIN_EFFICIENCY = 0.34
SYNC_BYTES_PER_S = 8.5e9
GATHER_BYTES_PER_S = 50e9
PINNED_BYTES_PER_S = 25e9
MOST_STAGED_BYTES = 32e9
"""Larger weights are assumed not to fit in host memory, so that both roles wait for the whole broadcast."""


class ModelOnGpu(Section):
    model: str = Field(description="A hub name, a model's folder, or its config.json")
    gpu: GpuName
    gpus_per_slot: int = Field(1, ge=1, description="The sampler's tensor-parallel size")
    lora_rank: int | None = Field(None, ge=1)


def derive_profile(wanted: ModelOnGpu, base: Path) -> Profile:
    try:
        shape = shape_of(_read_config(wanted.model, base))
    except KeyError as error:
        raise InputError(f"the config of {wanted.model} has no {error}; write a profile for it by hand") from None
    gpu = GPUS[wanted.gpu]
    count = wanted.gpus_per_slot
    weight_bytes = WEIGHT_BYTES * shape.parameters
    flops = count * gpu.bfloat16_flops
    bandwidth = count * gpu.bytes_per_s
    capacity = kv_capacity_tokens(shape, gpu.memory_bytes, count)
    if not capacity:
        raise InputError(
            f"the {weight_bytes / 1e9:.0f} GB of weights of {wanted.model} don't fit on {count} {wanted.gpu}; "
            "raise profile.gpus_per_slot"
        )
    sync_s = weight_bytes / SYNC_BYTES_PER_S
    sizes = {key: value for key, value in asdict(shape).items() if key in Memory.model_fields}
    profile = Profile(
        gpus_per_slot=count,
        kv_capacity_tokens=capacity,
        prefill_tokens_per_s=PREFILL_EFFICIENCY * flops / (2 * shape.active_parameters),
        train_tokens_per_s=TRAIN_EFFICIENCY * flops / (6 * shape.active_parameters),
        train_base_s=3.0,
        publish_s=sync_s,
        load_s=sync_s,
        wake_s=1.5,
        sleep_s=1.0,
        move_s=9.0,
        reward_s=0.1,
        decode=Decode(
            base_ms=1e3 * weight_bytes / (WEIGHT_READ_EFFICIENCY * bandwidth),
            per_sequence_ms=1e3 * 2 * shape.active_parameters / (DECODE_COMPUTE_EFFICIENCY * flops),
            per_kv_token_ms=1e3 * shape.kv_bytes_per_token / (KV_READ_EFFICIENCY * bandwidth),
        ),
        transport="broadcast",
        memory=Memory(gpu_gb=gpu.memory_bytes / 1e9, linked_gpus=gpu.most_linked, **sizes),
        sources={"all": f"assumed: first principles, for {wanted.model} on {wanted.gpu}"},
    )
    return with_lora(profile, wanted.lora_rank) if wanted.lora_rank else profile


def with_overlap(profile: Profile) -> Profile:
    """For a profile in which both roles wait for the whole broadcast: they pause only to copy through host memory."""
    memory = profile.memory
    if profile.transfer_s or not memory or memory.lora_rank:
        return profile
    size = WEIGHT_BYTES * memory.shape.parameters
    copy_s = size / PINNED_BYTES_PER_S
    if size > MOST_STAGED_BYTES or copy_s >= profile.load_s:
        return profile
    publish_s = min(profile.publish_s, size / GATHER_BYTES_PER_S + copy_s)
    changes = {"publish_s": publish_s, "load_s": copy_s, "transfer_s": profile.load_s}
    sources = profile.sources | dict.fromkeys(changes, "assumed: gathers at 50 GB/s, and host copies at 25 GB/s")
    return profile.model_copy(update=changes | {"sources": sources})


def with_lora(profile: Profile, rank: int) -> Profile:
    """Only the adapter is sent, but a sampler pauses to read the base weights from pageable memory and merge it."""
    assert profile.memory
    shape = profile.memory.shape
    memory = profile.memory.model_copy(update={"lora_rank": rank})
    changes = {
        "train_tokens_per_s": profile.train_tokens_per_s * _passes(profile.memory) / _passes(memory),
        "publish_s": profile.publish_s * min(1.0, shape.adapter_parameters(rank) / shape.parameters),
        "load_s": WEIGHT_BYTES * shape.parameters / SYNC_BYTES_PER_S,
        "transfer_s": 0.0,
        "min_trainers": 1,
    }
    sources = profile.sources | dict.fromkeys(changes, "assumed: from the costs of full training")
    return profile.model_copy(update=changes | {"memory": memory, "sources": sources})


def with_passes(profile: Profile, activation_checkpointing: bool, kl_term: bool) -> Profile:
    assert profile.memory
    recipe = {"activation_checkpointing": activation_checkpointing, "kl_term": kl_term}
    memory = profile.memory.model_copy(update=recipe)
    speed = profile.train_tokens_per_s * (_passes(profile.memory) / _passes(memory))
    return profile.model_copy(update={"train_tokens_per_s": speed, "memory": memory})


def _passes(memory: Memory) -> int:
    """A step's matrix products, in forward passes. The backward pass costs two, or one if the weights are frozen."""
    backward = 1 if memory.lora_rank else 2
    recomputed = 1 if memory.activation_checkpointing else 0
    reference = 1 if memory.kl_term else 0
    return 1 + backward + recomputed + reference


def _read_config(model: str, base: Path) -> dict[str, Any]:
    path = base / model
    if path.is_dir():
        path /= "config.json"
    try:
        if not path.exists() and path.suffix != ".json":
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        return dict(json.loads(read_text(path)))
    except Exception as error:  # the hub's client raises many exception types
        raise InputError(f"profile.model: can't read a config from {model!r}: {str(error).splitlines()[0]}") from error
