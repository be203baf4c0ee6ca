"""Reads a LoRA adapter in peft's layout, and translates between its names and the model's."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."


def read_adapter(folder: str | Path) -> dict[str, Tensor]:
    """The adapter's weights, under the names that they have in a model into which it is injected."""
    tensors = load_file(Path(folder) / WEIGHTS_FILE)
    return {_injected_name(name): weight for name, weight in tensors.items()}


def _injected_name(name: str) -> str:
    return name.removeprefix(PREFIX).removesuffix(".weight") + ".default.weight"


def stored_name(name: str) -> str:
    return PREFIX + name.replace(".default.", ".")


def adapted_modules(names: list[str]) -> list[str]:
    return sorted({name.partition(".lora_")[0] for name in names})
