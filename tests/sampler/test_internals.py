"""What the sampler says when a real library has lost one of its private names."""

import re

import pytest
import torch
import transformers

from sampler import cpu_attention, cpu_linear, internals
from tests.models import random_llama


def refused(library, name):
    start = re.escape(f"{library.__name__} {library.__version__} has no ")
    return pytest.raises(internals.UnsupportedVersion, match=rf"{start}\S+{name}, .*; install {library.__name__}>=")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch packs no weights")
def test_only_large_float32_layers_need_the_packed_product(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", torch.ops.without_operators)
    cpu_linear.pack(torch.nn.Linear(8, 8))
    cpu_linear.pack(torch.nn.Linear(256, 256, dtype=torch.bfloat16))
    with refused(torch, "_reorder_linear_weight"):
        cpu_linear.pack(torch.nn.Linear(256, 256))


def test_only_bfloat16_on_cpu_needs_to_know_the_attention(monkeypatch):
    model = random_llama(seed=0)
    monkeypatch.delattr(transformers.PreTrainedConfig, "_attn_implementation")
    cpu_attention.use_where_faster(model)
    with refused(transformers, "_attn_implementation"):
        cpu_attention.use_where_faster(model.to(torch.bfloat16))


@pytest.mark.vllm
def test_a_vllm_engine_without_its_core():
    import vllm

    with refused(vllm, "batch_queue"):
        internals.has_pass_in_flight(object.__new__(vllm.LLMEngine))
