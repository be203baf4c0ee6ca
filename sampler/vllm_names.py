"""Translates between the names that weights have in a `transformers` model and those that vLLM expects."""

import re
from collections.abc import Iterable, Iterator

from torch import Tensor

WITH_VISION = ("qwen3_5", "qwen3_5_moe")
"""For these, `transformers` loads only the language model, and vLLM the wrapper around it."""
WRAPPER = "language_model."
MIXTRAL_MATRICES = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


def for_vllm(model_type: str, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights:
        if model_type in WITH_VISION:
            yield re.sub(r"^model\.", f"model.{WRAPPER}", name), weight
        elif model_type == "mixtral":
            yield from _as_mixtrals_files(name.replace(".mlp.", ".block_sparse_moe."), weight)
        else:
            yield name, weight


def from_vllm(name: str) -> str:
    return name.removeprefix(WRAPPER)


def _as_mixtrals_files(name: str, weight: Tensor) -> Iterator[tuple[str, Tensor]]:
    experts, _, stack = name.rpartition(".")
    matrices = MIXTRAL_MATRICES.get(stack)
    if not matrices:
        yield name, weight
        return
    for number, expert in enumerate(weight):
        for matrix, rows in zip(matrices, expert.chunk(len(matrices)), strict=True):
            yield f"{experts}.{number}.{matrix}.weight", rows
