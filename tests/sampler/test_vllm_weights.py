"""What the vLLM engine does to weights on their way in, which needs no vLLM to check."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from sampler.vllm_engine import LoadCheck
from sampler.vllm_names import for_vllm, from_vllm
from sampler.vllm_workers import add_to_sums
from tests.models import ATTENTION, SIZES


def mixtral():
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **SIZES, **ATTENTION, num_local_experts=4))


def qwen3_5():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=SIZES | ATTENTION, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("published", [mixtral, qwen3_5])
def test_vllm_gets_the_tensors_of_the_models_own_files(published, tmp_path):
    (model := published()).save_pretrained(tmp_path)
    trained = AutoModelForCausalLM.from_pretrained(tmp_path)
    sent = dict(for_vllm(model.config.model_type, trained.named_parameters()))
    stored = {name: each for name, each in load_file(tmp_path / "model.safetensors").items() if "visual" not in name}
    assert sent.keys() == stored.keys()
    assert all(torch.equal(sent[name], stored[name]) for name in stored)
    assert from_vllm("language_model.model.norm.weight") in dict(trained.named_parameters())


def sums_of(weights):
    sums = {}
    for name, weight in weights.items():
        add_to_sums(sums, name, weight.contiguous())
    return sums


def as_two_workers_hold(weights):
    """Layer 0 is fused and sliced, layer 1 replicated, layer 2 partly out of sight, and the head padded and sliced."""
    gate, up, down, whole, router, _, head = weights.values()
    parts = gate.chunk(2), up.chunk(2), down.chunk(2, dim=1), torch.cat([head, torch.zeros_like(head)]).chunk(2)
    return [
        sums_of({"layers.0.gu": torch.cat([g, u]), "layers.0.d": d, "layers.1.w": whole, "lm_head.weight": h})
        | sums_of({"layers.2.router": router[:4]})
        for g, u, d, h in zip(*parts, strict=True)
    ]


@pytest.mark.parametrize("lost", ["layers.0.down", "layers.1.whole", "lm_head.weight"])
def test_a_weight_that_vllm_didnt_load_is_noticed_in_whatever_form_it_holds_it(lost):
    names = ["layers.0.gate", "layers.0.up", "layers.0.down", "layers.1.whole", "layers.2.router", "layers.2.w"]
    weights = dict(zip([*names, "lm_head.weight"], torch.randn(7, 16, 16).bfloat16(), strict=True))
    check = LoadCheck()
    check.confirm(sums_of(weights), as_two_workers_hold(weights))
    for name in (lost, "layers.2.w"):
        weights[name].view(torch.int16)[3, 11] ^= 1
    check.confirm(sums_of(weights), held := as_two_workers_hold(weights))
    weights[lost].view(torch.int16)[5, 2] ^= 1
    with pytest.raises(RuntimeError, match=f"1 layers differ from the trainer's, such as {lost.rpartition('.')[0]}"):
        check.confirm(sums_of(weights), held)
