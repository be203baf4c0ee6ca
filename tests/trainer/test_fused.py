"""The layers and the attention call that CUDA gets, against the plain model."""

from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen as torch_varlen
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM

from tests.models import ATTENTION, FAMILIES, SIZES
from tests.trainer.test_logprobs import SEQUENCES, assert_like_a_plain_pass
from trainer import fused, varlen
from trainer.config import FUSED_FAMILIES
from trainer.tree_attention import use_trees_if_possible
from trimtab.data.memory import shape_of

HEADS = [torch.Size(each) for each in ((4, 8), (2, 8), (2, 8))]


def kernel_on_cpu(aligned_at_the_end):
    """It does what `varlen_attn` is documented to do, which has no CPU kernel."""

    def kernel(query, key, value, query_ends, key_ends, most_queries, most_keys, *, scale, window_size, enable_gqa):
        assert (window_size, query_ends.dtype) == ((-1, 0), torch.int32)
        assert (most_queries, most_keys) == (query_ends.diff().max(), key_ends.diff().max())
        mixed = []
        for (a, b), (c, d) in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
            mask = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a) if aligned_at_the_end else 0)
            rows = [each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d])]
            mixed.append(scaled_dot_product_attention(*rows, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1))
        return torch.cat(mixed)

    return kernel


@pytest.fixture
def no_compiler(monkeypatch):
    def fail(_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", fail)
    for kernel in fused.KERNELS:
        monkeypatch.setattr(kernel, "failed", False)


def model_of(family, **changes):
    torch.manual_seed(0)
    sizes = SIZES | FAMILIES.get(family, ATTENTION) | {"sliding_window": None} | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes)).eval()
    for name, weight in model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data.uniform_(0.5, 1.5)
    return model


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize("family", FUSED_FAMILIES)
@pytest.mark.parametrize("sequences", [SEQUENCES, SEQUENCES[-2:]], ids=["shared", "unshared"])
def test_fused_layers_and_one_attention_call_give_the_plain_gradient(family, sequences, monkeypatch):
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel_on_cpu(True))
    monkeypatch.setattr(varlen, "has_kernel", lambda *_: True)
    plain, model = model_of(family), model_of(family)
    use_trees_if_possible(model)
    assert fused.fuse(model)
    assert_like_a_plain_pass(model, plain, sequences, 5e-4)
    assert fused.rotated.failed


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"sliding_window": 6}),
        ("mistral", {"sliding_window": 6}),
        ("qwen2", {"sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1}),
        ("llama", {"hidden_act": "gelu"}),
    ],
)
def test_layers_of_another_kind_are_left_alone_and_the_budget_knows_it(family, changes):
    model = model_of(family, **changes)
    use_trees_if_possible(model)
    assert not fused.fuse(model)
    assert not shape_of(model.config.to_dict()).fusable
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("kernel", "is_used"),
    [(kernel_on_cpu(True), True), (kernel_on_cpu(False), False), (torch_varlen.varlen_attn, False)],
    ids=["right", "misaligned", "missing"],
)
def test_an_attention_kernel_is_used_only_if_it_proves_right_even_within_a_recomputed_layer(
    kernel, is_used, monkeypatch
):
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    varlen.is_right.cache_clear()
    answers = []

    def layer(states):
        answers.append(varlen.is_right(torch.device("cpu"), torch.bfloat16, *HEADS))
        return states.sin()

    torch.utils.checkpoint.checkpoint(layer, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    varlen.is_right.cache_clear()
    assert answers == [is_used] * 2
