"""Writes a model that `transformers` and vLLM load, without ever holding all of it."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from trainer.config import Lora
from trainer.pretrained import adapter_config

FILE_BYTES = 2 * 2**30

Weights = Iterable[tuple[str, Tensor]]


def save_model(model: Any, weights: Weights, folder: Path) -> None:
    """`model` gives the settings, and may be hollow. The weights are float32: RL's updates are often too small for
    bfloat16 to hold."""
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = "float32", [type(model).__name__]
    config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    file_of, total = _write_files(weights, folder)
    if len(set(file_of.values())) == 1:
        (folder / _file_name(1)).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_adapter(lora: Lora, base: str, weights: Weights, folder: Path) -> None:
    """In peft's layout. `base` is the model's name as the user gave it."""
    tensors = {f"base_model.model.{name.replace('.default.', '.')}": weight.cpu().clone() for name, weight in weights}
    config = adapter_config(lora)
    config.base_model_name_or_path, config.inference_mode = base, True
    config.target_modules = sorted({name.split(".")[-3] for name in tensors})
    config.save_pretrained(folder)
    _save(tensors, folder / "adapter_model.safetensors")


def _write_files(weights: Weights, folder: Path) -> tuple[dict[str, str], int]:
    """Returns the file that each weight is in, and their size in all."""
    file_of: dict[str, str] = {}
    held: dict[str, Tensor] = {}
    number, size, total = 1, 0, 0
    for name, weight in weights:
        if held and size + weight.nbytes > FILE_BYTES:
            _save(held, folder / _file_name(number))
            held, number, size = {}, number + 1, 0
        held[name], file_of[name] = weight.to("cpu", copy=True).contiguous(), _file_name(number)
        size, total = size + weight.nbytes, total + weight.nbytes
    _save(held, folder / _file_name(number))
    return file_of, total


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    """safetensors leaves a file to its owner alone, and a model is often served by another user."""
    path.touch()
    usual = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(usual)


def _file_name(number: int) -> str:
    return f"model-{number:05}.safetensors"
