"""Writes a model that `transformers` and vLLM load, without ever having all of it in memory."""

import copy
import json
import re
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trainer.adapters import WEIGHTS_FILE, adapted_modules, stored_name
from trainer.buckets import NamedWeights
from trainer.config import Lora
from trainer.pretrained import adapter_config, has_fused_experts, persistent_buffers

FILE_BYTES = 2 * 2**30


def save_model(model: Any, weights: NamedWeights, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    """The default is float32, because RL's updates are often too small for bfloat16. `model` supplies only the
    config and the buffers, so its own weights may be on the meta device."""
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    tensors = chain(((name, weight.detach().to(dtype)) for name, weight in weights), persistent_buffers(model).items())
    file_of, total = _write_files(_as_published(model, tensors) if has_fused_experts(model) else tensors, folder)
    if len(set(file_of.values())) == 1:
        (folder / _file_name(1)).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_adapter(model: Any, lora: Lora, base: str, weights: NamedWeights, folder: Path) -> None:
    """Write a LoRA adapter in peft's layout. `base` is the model's name as the user gave it."""
    tensors = {name: weight.cpu().clone() for name, weight in weights}
    modules = adapted_modules(list(tensors))
    # A short name such as `up_proj` would make peft adapt stacked experts too, or layers that the adapter left out.
    by_full_name = has_fused_experts(model) or lora.start
    config = adapter_config(lora, modules if by_full_name else [name.split(".")[-1] for name in modules])
    config.base_model_name_or_path = base
    config.inference_mode = True
    config.save_pretrained(folder)
    _save({stored_name(name): weight for name, weight in tensors.items()}, folder / WEIGHTS_FILE)


def _as_published(model: Any, tensors: NamedWeights) -> NamedWeights:
    """Give the tensors the names and shapes that the model's files had, with a matrix for each expert."""
    for _, layer in groupby(tensors, key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        yield from revert_weight_conversion(model, dict(layer)).items()


def _write_files(weights: NamedWeights, folder: Path) -> tuple[dict[str, str], int]:
    """Write the weights, and return the file that each is in and their total size."""
    file_of: dict[str, str] = {}
    pending: dict[str, Tensor] = {}
    number = 1
    size = 0
    total = 0
    for name, weight in weights:
        if pending and size + weight.nbytes > FILE_BYTES:
            _save(pending, folder / _file_name(number))
            pending = {}
            number += 1
            size = 0
        pending[name] = weight.to("cpu", copy=True).contiguous()
        file_of[name] = _file_name(number)
        size += weight.nbytes
        total += weight.nbytes
    _save(pending, folder / _file_name(number))
    return file_of, total


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """Save with the usual file mode. safetensors would let only the owner read it, and another user may serve it."""
    path.touch()
    usual = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(usual)


def _file_name(number: int) -> str:
    return f"model-{number:05}.safetensors"
