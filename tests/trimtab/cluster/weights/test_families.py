"""For many model families: the sampler and the trainer agree before and after an update, and the saved model is the
trained one. The models are tiny, and their weights and buffers are random."""

import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import chain
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from sampler.engine import EngineConfig
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from sampler.vllm_engine import VllmEngine
from tests.models import ATTENTION, FAMILIES, SIZES, plain_logprobs
from trainer.batch import Batch, Sample
from trainer.config import Lora, TrainerConfig
from trainer.pretrained import IncompleteModel, persistent_buffers, trained_shapes
from trainer.rank import TrainerRank
from trainer.saving import save_adapter, save_model
from trimtab.cluster.weights.lora_merge import BaseWeights
from trimtab.data.model_files import ModelInfo

CONTEXT_TOKENS = 32
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 1, "topk_group": 1, "num_hidden_layers": 4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
MANY = FAMILIES | {
    "llama": ATTENTION,
    "qwen2": ATTENTION | {"tie_word_embeddings": True},
    "olmo2": ATTENTION,
    "gemma3_text": ATTENTION | {"sliding_window": 6},
    "mixtral": ATTENTION | {"num_local_experts": 4},
    "gpt_oss": ATTENTION | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "glm4_moe": ATTENTION | ROUTED,
    "deepseek_v3": ROUTED | LATENT | {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 48},
    "phi3": ATTENTION | {"original_max_position_embeddings": 12, "rope_parameters": LONG_ROPE},
}
WITH_LORA = ("llama", "gpt2", "qwen3_moe", "mixtral", "glm4_moe", "deepseek_v3")


def write_model(family, folder, **changes):
    torch.manual_seed(0)
    values = SIZES | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1} | MANY[family] | changes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **values))
    for buffer in persistent_buffers(model).values():
        buffer.normal_()
    model.save_pretrained(folder)
    return ModelInfo(None, frozenset(), None, None, "", model.config).overrides(CONTEXT_TOKENS)


def sample(engine):
    rollouts = [Rollout(0, index, [3, 4, 5 + index], 4 + 5 * index) for index in range(4)]
    for rollout in rollouts:
        engine.submit(rollout)
    while engine.busy:
        engine.step()
    return rollouts


def as_batch(rollouts, version):
    columns = ("logprobs", np.float32), ("versions", np.int32), ("loss_mask", np.bool_)
    group = [
        Sample(
            np.array(each.context, np.int32), *(np.array(getattr(each, key), kind) for key, kind in columns), each.index
        )
        for each in rollouts
    ]
    return Batch([group], version, learning_rate=0.01)


def gap(model, rollouts):
    logprobs = (plain_logprobs(model, list(each.prompt), each.tokens, 1.0).detach().numpy() for each in rollouts)
    return max(np.abs(ours - each.logprobs).max() for ours, each in zip(logprobs, rollouts, strict=True))


def names_in(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


def engine_config(start):
    return EngineConfig(start, "cpu", "float32", 1.0, frozenset(), CONTEXT_TOKENS, 8, cpu_kv_cache_gb=0.1)


def train_and_save(folder, overrides, lora):
    start = str(folder / "start")
    engine = TorchEngine(replace(engine_config(start), overrides=overrides))
    rank = TrainerRank(TrainerConfig(start, "cpu", "float32", lora=lora, overrides=overrides))
    rank.join(str(folder / "rendezvous"), 0, 1)

    def whole_weights():
        weights = dict(rank.full_weights())
        return BaseWeights(start, lora, "cpu").merged(weights, torch.float32) if lora else weights.items()

    try:
        for version in range(3):
            engine.sleep()
            engine.wake()
            engine.load_weights(chain(whole_weights(), rank.buffers.items()), version)
            rollouts = sample(engine)
            if version < 2:
                result = rank.step(as_batch(rollouts, version))
                assert result.updated
                assert result.on_policy_gap < 1e-4
        save_model(rank.skeleton, whole_weights(), folder / "saved")
        if lora:
            save_adapter(rank.skeleton, lora, start, rank.full_weights(), folder / "adapter")
    finally:
        rank.leave()
    saved, loading = AutoModelForCausalLM.from_pretrained(folder / "saved", output_loading_info=True)
    assert not loading["missing_keys"]
    assert gap(saved, rollouts) < 1e-3
    assert gap(AutoModelForCausalLM.from_pretrained(start, **overrides), rollouts) > 0.01
    return rollouts


@pytest.mark.parametrize("family", MANY)
def test_both_roles_compute_the_same_model_and_that_model_is_saved(family, tmp_path):
    train_and_save(tmp_path, write_model(family, tmp_path / "start"), None)
    assert names_in(tmp_path / "saved") == names_in(tmp_path / "start")


@pytest.mark.parametrize("family", WITH_LORA)
def test_the_same_holds_for_an_adapter_which_peft_loads(family, tmp_path):
    peft = pytest.importorskip("peft")
    rollouts = train_and_save(tmp_path, write_model(family, tmp_path / "start"), Lora(2, 4))
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    assert gap(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), rollouts) < 1e-3


def gap_after_an_update_of_vllm(start):
    engine, model = VllmEngine(engine_config(start)), AutoModelForCausalLM.from_pretrained(start).requires_grad_(False)
    tensors = dict(model.named_parameters()) | persistent_buffers(model)
    for version in (1, 2):
        for tensor in tensors.values():
            tensor.add_(torch.randn_like(tensor) * tensor.std())
        engine.load_weights(tensors.items(), version)
    return gap(model, sample(engine))


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["glm4_moe", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_vllm_takes_stacked_experts_and_a_routers_bias(family, tmp_path):
    sizes = {"moe_intermediate_size" if family == "glm4_moe" else "intermediate_size": 64}
    write_model(family, tmp_path, hidden_size=128, head_dim=32, initializer_range=0.08, **sizes)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # vLLM keeps the process groups of its first model
        assert fresh.submit(gap_after_an_update_of_vllm, str(tmp_path)).result() < 1e-3


def test_a_weight_that_is_missing_or_misshapen_is_named(tiny_model, tmp_path):
    folder, name = shutil.copytree(tiny_model, tmp_path / "model"), "model.layers.1.mlp.up_proj.weight"
    tensors = load_file(f"{tiny_model}/model.safetensors")
    weight = tensors.pop(name)
    for damaged, problem in ((tensors, "lack"), (tensors | {name: weight[1:]}, "have the wrong shape for")):
        save_file(damaged, folder / "model.safetensors")
        with pytest.raises(IncompleteModel, match=f"{problem} 1 of its weights: {name}"):
            TrainerRank(TrainerConfig(str(folder), "cpu", "float32"))


@pytest.mark.parametrize("own_head", [False, True])
def test_a_resume_expects_a_head_only_if_the_files_keep_it_untied(own_head, tmp_path):
    write_model("qwen2", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"] + 1} if own_head else {}
    save_file(tensors | head, tmp_path / "model.safetensors")
    assert ("lm_head.weight" in trained_shapes(str(tmp_path), None)) == own_head
