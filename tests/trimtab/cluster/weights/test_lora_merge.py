import torch

from tests.models import random_llama
from trainer.config import Lora
from trimtab.cluster.weights.lora_merge import BaseWeights


def test_an_adapter_too_small_for_bfloat16_still_reaches_the_sampler_on_average(tmp_path):
    random_llama(0).bfloat16().save_pretrained(tmp_path)
    base, module = BaseWeights(str(tmp_path), Lora(1, 1), "cpu"), "model.layers.0.mlp.up_proj"

    def merged(size):
        halves = {f"{module}.lora_A.default.weight": torch.ones(1, 128)}
        halves[f"{module}.lora_B.default.weight"] = torch.full((160, 1), size)
        return dict(base.merged(halves, torch.bfloat16))[f"{module}.weight"].float()

    start = merged(0.0)
    assert torch.equal(start, random_llama(0).bfloat16().get_submodule(module).weight.float())
    assert ((start + 2e-5).bfloat16().float() - start).mean() < 0.5e-5
    assert 1.8e-5 < (merged(2e-5) - start).mean() < 2.2e-5
