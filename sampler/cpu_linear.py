"""Matrix products for float32 on CPU, with weights that are packed once for each update and not at every token."""

import torch
from torch import nn

from sampler.internals import packed_linear

FEWEST_ELEMENTS = 2**16
"""A smaller matrix stays in the cache anyway."""
USUAL_ROWS = 32


def pack(model: nn.Module) -> None:
    """Call this whenever the weights have changed. It keeps a second copy of each matrix."""
    unpack(model)
    if not torch.backends.mkldnn.is_available():
        return
    for layer in _layers(model):
        weight = layer.weight
        if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= FEWEST_ELEMENTS:
            vars(layer)["forward"] = packed_linear(weight, layer.bias, USUAL_ROWS)


def unpack(model: nn.Module) -> None:
    for layer in _layers(model):
        vars(layer).pop("forward", None)


def _layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if type(module) is nn.Linear]
