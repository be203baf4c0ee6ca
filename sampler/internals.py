"""The private names of torch, `transformers` and vLLM that the engines use.

They were checked against torch 2.11, 2.13 and 2.14, transformers 5.17, 5.19, 5.25 and 5.27, and vLLM 0.32 and 0.35.
Each is looked up when it is needed, so a version that lacks one still does whatever can be done without it.
What runs inside vLLM's own workers is in `vllm_workers`, which can import nothing of ours.
"""

from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

KNOWN_TO_WORK = {"torch": "torch>=2.13,<2.15", "transformers": "transformers>=5.19,<5.28", "vllm": "vllm>=0.32,<0.36"}


class UnsupportedVersion(Exception):
    """An installed library lacks a private name."""


def packed_linear(weight: Tensor, bias: Tensor | None, usual_rows: int) -> Callable[[Tensor], Tensor]:
    """Pack a copy of the weight for oneDNN, and return a linear layer's `forward` that multiplies by that copy."""
    reorder = _attribute("torch", torch, "ops.mkldnn._reorder_linear_weight")
    multiply = _attribute("torch", torch, "ops.mkldnn._linear_pointwise")
    packed = reorder(weight, usual_rows)
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


def attention_implementation(model: Any) -> str | None:
    return _attribute("transformers", model, "config._attn_implementation")


def is_stateful(model: Any) -> bool:
    """Whether the model is marked as recurrent. Later versions have no such mark, and tell by the cache's layers."""
    return getattr(model, "_is_stateful", False)


def step_core(llm: Any) -> list[Any]:
    """Step a vLLM engine's core, and return its `EngineCoreOutput` for each request that got a token."""
    return _attribute("vllm", llm, "engine_core.get_output")().outputs


def has_pass_in_flight(llm: Any) -> bool:
    """Whether a vLLM engine that schedules ahead has launched a forward pass whose tokens it hasn't returned."""
    return bool(_attribute("vllm", llm, "engine_core.engine_core.batch_queue"))


def _attribute(library: str, owner: object, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError as error:
        installed = import_module(library).__version__
        raise UnsupportedVersion(
            f"{library} {installed} has no {path}, which the sampler needs; install {KNOWN_TO_WORK[library]}"
        ) from error
