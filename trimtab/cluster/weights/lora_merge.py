"""Merges a LoRA adapter into the base weights, which each sampler maps from their files.

Only the adapter travels. The engine gets ordinary weights, so it needs no LoRA kernels and decodes at full speed.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from trainer.buckets import NamedWeights
from trainer.config import Lora

DITHER_ELEMENTS = 2**20 + 7


class BaseWeights:
    def __init__(self, folder: str, lora: Lora, device: str) -> None:
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", use_safetensors=True)
        self._scale = lora.alpha / lora.rank
        self._device = device
        dither = torch.randint(2**16, (DITHER_ELEMENTS,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
        self._dither = dither.to(device)

    @torch.no_grad()
    def merged(self, adapter: Mapping[str, Tensor], dtype: torch.dtype) -> NamedWeights:
        unused = set(adapter)
        for name, weight in self._model.named_parameters():
            module = name.removesuffix(".weight")
            pair = [f"{module}.lora_{side}.default.weight" for side in "BA"]
            if pair[0] not in adapter:
                yield name, weight.detach().to(self._device).to(dtype)
                continue
            up, down = (adapter[key].to(self._device, torch.float32) for key in pair)
            if isinstance(self._model.get_submodule(module), Conv1D):  # GPT-2 stores its matrices transposed
                up, down = down.T, up.T
            moved = weight.to(self._device)  # asked to do both at once, torch would convert it on the host
            exact = moved.to(torch.float32, copy=True).addmm_(up, down, alpha=self._scale)
            unused -= set(pair)
            yield name, self._to_bfloat16(exact) if dtype == torch.bfloat16 else exact
        if unused:
            raise ValueError(f"the adapter has {len(unused)} weights that match none of the model's: {min(unused)}")

    def _to_bfloat16(self, exact: Tensor) -> Tensor:
        """Round stochastically. While the adapter is small, the nearest bfloat16 value is the base weight itself, so
        ordinary rounding would leave the sampler behind the trainer."""
        bits = exact.view(torch.int32).view(-1)
        for chunk in bits.split(DITHER_ELEMENTS):
            chunk.add_(self._dither[: len(chunk)]).bitwise_and_(-(2**16))
        return exact.to(torch.bfloat16)
