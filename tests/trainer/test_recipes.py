"""Each preset's gradient against TRL's own `compute_loss`, on the same batch and on any number of ranks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

from tests.models import plain_logprobs, random_llama
from tests.trainer.ranks import first_moments
from tests.trainer.test_rank import TEMPERATURE, make_groups
from tests.trimtab.commands import ROOT
from trainer.advantages import ADVANTAGES
from trainer.batch import Batch
from trainer.config import Lora
from trimtab.config.job import Job
from trimtab.config.trainer_settings import loss_config

MAX_TOKENS = 16
IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {"beta": 0.0},
}
OWN_LOSS = """
def loss(inputs):
    ratios = (inputs.logprobs - inputs.sampler_logprobs).exp()
    return -inputs.sequence_mean(ratios) * inputs.advantages + 0.1 * inputs.logprobs, {"ratio": ratios}
"""


def job_of(**algorithm):
    sections = {"model": {"name": "m"}, "data": {"path": "d"}, "rollout": {"max_tokens": MAX_TOKENS}}
    return Job.model_validate(sections | {"algorithm": algorithm})


def batch_of(job, drift=0.5):
    """Five groups, of which one has equal rewards. Every response token counts, as RLOO in TRL has no other mask."""
    model = random_llama(0)
    groups = []
    for group in make_groups(0, 5, skipped=(1,), drift=0):
        advantages = ADVANTAGES[job.algorithm.resolved().advantage]([sample.reward for sample in group])
        groups.append([])
        for sample, advantage in zip(group, advantages, strict=True):
            count, rng = len(sample.logprobs), np.random.default_rng(sample.tokens)
            exact = logprobs_under(model, sample).numpy()
            stale = np.minimum(0, exact + drift * rng.normal(size=count) * rng.choice([0.05, 1, 4])).astype(np.float32)
            changes = {"advantage": advantage, "needs_pass": job.algorithm.needs_every_group}
            groups[-1].append(replace(sample, logprobs=stale, loss_mask=np.ones(count, bool), **changes))
    return groups


@torch.no_grad()
def logprobs_under(model, sample):
    split = -len(sample.logprobs)
    return plain_logprobs(model, sample.tokens[:split].tolist(), sample.tokens[split:].tolist(), TEMPERATURE)


def our_step(ranks, config, job, groups, size, moved_from=None, **changes):
    """The gradient of one step, which is Adam's first moment while its beta is 0."""
    step = replace(config.step, loss=loss_config(job), adam_betas=(0.0, 0.99))
    ranks.start(replace(config, step=step, max_grad_norm=1e9, weight_decay=0.0, **changes), moved_from or size)
    if moved_from:  # so that the weights differ from the reference's
        ranks.step(Batch(make_groups(7, 2), 0, 3e-3))
        ranks.offload()
        ranks.resize(size)
        ranks.offload()
    weights, result = ranks.weights(), ranks.step(Batch(groups, 1, 0.0))
    shards = ranks.all(first_moments)
    return {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}, result, weights


def trl_gradient(model, groups, tmp_path, preset, **settings):
    from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer  # vLLM's environment collects this file too

    samples = [sample for group in groups for sample in group]
    kinds = (RLOOTrainer, RLOOConfig) if preset == "rloo" else (GRPOTrainer, GRPOConfig)
    usual = {"per_device_train_batch_size": len(samples), "num_generations": 3, "max_completion_length": MAX_TOKENS}
    quiet = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": "none"}
    corrected = settings.pop("corrected", False)
    arguments = kinds[1](temperature=TEMPERATURE, **usual | quiet | IN_TRL[preset] | settings)
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "examples/quickstart/model")
    data = Dataset.from_list([{"prompt": "1"}] * 15)
    trainer = kinds[0](model, lambda completions, **_: [], arguments, data, processing_class=tokenizer)
    trainer.current_gradient_accumulation_steps, trainer.use_vllm = 1, corrected

    def padded(rows, side="right"):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, padding_side=side)

    prompts = [sample.tokens[: -len(sample.logprobs)].astype(int) for sample in samples]
    responses = [sample.tokens[-len(sample.logprobs) :].astype(int) for sample in samples]
    sampled = padded([sample.logprobs for sample in samples])
    reference = random_llama(0)
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded(map(np.ones_like, prompts), "left"),
        "completion_ids": padded(responses),
        "completion_mask": padded(map(np.ones_like, responses)),
        "advantages": torch.tensor([sample.advantage for sample in samples]),
        "sampling_per_token_logps" if corrected else "old_per_token_logps": sampled,
        "old_logps": sampled.sum(dim=1),
        "ref_per_token_logps": padded([logprobs_under(reference, sample) for sample in samples]),
        "num_items_in_batch": torch.tensor(sum(map(len, responses))),
    }
    trainer.compute_loss(trainer.model, inputs).backward()
    return {name: weight.grad.numpy() for name, weight in trainer.model.named_parameters()}


def assert_same_gradient(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert np.linalg.norm(ours[name] - gradient) < 1e-3 * np.linalg.norm(gradient), name


def model_with(weights, name):
    model = random_llama(0)
    model.load_state_dict({key: torch.from_numpy(weight) for key, weight in weights.items()}, strict=False)
    model.config._name_or_path = name  # TRL loads its reference from there
    return model


@pytest.mark.parametrize("preset", IN_TRL)
def test_a_preset_has_trls_gradient_on_one_two_and_three_ranks(ranks, config, tmp_path, preset):
    groups = batch_of(job := job_of(preset=preset))
    expected = trl_gradient(model_with({}, config.model), groups, tmp_path, preset)
    for size in (1, 2, 3):
        gradient, result, _ = our_step(ranks, config, job, groups, size)
        assert_same_gradient(gradient, expected)
        assert result.noise
        assert 0 < result.masked_share < 1 or preset == "cispo", "some tokens must be clipped, or the test is weak"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"kl_coef": 2.0}, {"beta": 2.0}),
        ({"kl_coef": 2.0, "kl_weighted": False}, {"beta": 2.0, "use_bias_correction_kl": False}),
        (
            {"ratio_against": "trainer"},
            {
                "corrected": True,
                "vllm_importance_sampling_mode": "token_truncate",
                "vllm_importance_sampling_clip_max": 2,
            },
        ),
    ],
    ids=["kl", "plain kl", "decoupled"],
)
def test_further_terms_match_trls_after_a_role_move(ranks, config, tmp_path, ours, theirs):
    groups = batch_of(job := job_of(preset="grpo", **ours), drift=0.1)
    gradient, result, weights = our_step(ranks, config, job, groups, 3, moved_from=2)
    assert_same_gradient(gradient, trl_gradient(model_with(weights, config.model), groups, tmp_path, "grpo", **theirs))
    assert (result.loss_metrics.get("reference_kl", 0) > 0.01) == ("kl_coef" in ours)


def test_under_lora_the_reference_is_the_base_model(ranks, config):
    groups = batch_of(job := job_of(preset="grpo", kl_coef=1.0), drift=0)
    _, result, adapter = our_step(ranks, config, job, groups, 2, moved_from=1, lora=Lora(4, 64))
    merged = random_llama(0).requires_grad_(False)
    for name in (name.removesuffix(".lora_A.default.weight") for name in adapter if "lora_A" in name):
        up, down = (torch.from_numpy(adapter[f"{name}.lora_{side}.default.weight"]) for side in "BA")
        merged.get_submodule(name).weight += 16 * up @ down
    samples = [sample for group in groups for sample in group]
    gaps = torch.cat([torch.from_numpy(each.logprobs) - logprobs_under(merged, each) for each in samples])
    assert result.loss_metrics["reference_kl"] == pytest.approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-2)
    assert result.loss_metrics["reference_kl"] > 1e-3


def test_a_users_loss_gets_whole_responses_and_every_group(ranks, config, tmp_path):
    (tmp_path / "mine.py").write_text(OWN_LOSS)
    groups = batch_of(job := job_of(loss=f"{tmp_path}/mine.py:loss", aggregation="sequences"), drift=0.1)
    groups[0][0] = replace(groups[0][0], loss_mask=np.zeros_like(groups[0][0].loss_mask))  # as if it were cut off
    model, total = random_llama(0), 0
    for sample in [sample for group in groups for sample in group][1:]:
        split = -len(sample.logprobs)
        logprobs = plain_logprobs(model, sample.tokens[:split].tolist(), sample.tokens[split:].tolist(), TEMPERATURE)
        total += (-(logprobs - torch.from_numpy(sample.logprobs)).exp() * sample.advantage + 0.1 * logprobs).mean() / 15
    total.backward()
    gradient, result, _ = our_step(ranks, config, job, groups, 2)
    assert_same_gradient(gradient, {name: weight.grad.numpy() for name, weight in model.named_parameters()})
    assert result.loss_metrics["ratio"] == pytest.approx(1, abs=0.2)
