"""Reads the settings of the LoRA adapter that a job starts from."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.data.text import read_text
from trimtab.errors import InputError

UNSUPPORTED = (
    "use_dora",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "target_parameters",
    "alora_invocation_tokens",
    "layer_replication",
)
KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The other values of `init_lora_weights`, such as PiSSA, change the base weights that the adapter belongs on."""


class AdapterInfo(NamedTuple):
    rank: int
    alpha: float
    base: str | None
    """The model that the adapter says it was trained on."""


def read_adapter_info(folder: str) -> AdapterInfo:
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (Path(folder) / name).is_file():
            raise InputError(f"model.adapter: {folder} has no {name}; it should be a folder that peft has saved")
    try:
        config = json.loads(read_text(Path(folder) / "adapter_config.json"))
        rank = int(config["r"])
        alpha = float(config["lora_alpha"])
        if rank < 1 or not 0 < alpha < math.inf:
            raise ValueError("r and lora_alpha must be positive")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"model.adapter: adapter_config.json in {folder} is not a LoRA adapter's: {error!r}") from None
    if unsupported := _unsupported(config):
        raise InputError(
            f"model.adapter: the adapter in {folder} uses {', '.join(unsupported)}, and only plain LoRA "
            "can be trained on; merge it into its model, and give that as model.name"
        )
    if config.get("use_rslora"):  # it divides alpha by the root of the rank, where LoRA divides it by the rank
        alpha *= math.sqrt(rank)
    return AdapterInfo(rank, alpha, config.get("base_model_name_or_path"))


def _unsupported(config: dict[str, Any]) -> list[str]:
    found = [key for key in UNSUPPORTED if config.get(key)]
    if config.get("bias", "none") != "none":
        found.append("bias")
    initialisation = config.get("init_lora_weights", True)
    if initialisation not in KEEP_THE_BASE:
        found.append(f"the initialisation {initialisation}")
    kind = config.get("peft_type", "LORA")
    if not found and kind != "LORA":
        found.append(str(kind))
    return found
