"""The sharded trainer against a plain one: one process, one sequence at a time, torch's own AdamW."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.models import VOCABULARY, plain_logprobs, random_llama
from tests.trainer.ranks import failed_kernels, step_with_little_memory
from trainer.batch import Batch, Sample
from trainer.config import Lora
from trainer.ess import pooled
from trainer.noise import halves_norms, noise_for_adam, random_halves

TEMPERATURE = 0.6
RATE = 1e-3


def make_groups(seed, count, size=3, skipped=(), drift=0.5):
    rng, model, groups = np.random.default_rng(seed), random_llama(0), []
    for index in range(count):
        prompt, group = rng.integers(VOCABULARY, size=rng.integers(2, 9)).tolist(), []
        for _ in range(size):
            response = rng.integers(VOCABULARY, size=(length := rng.integers(2, 14))).tolist()
            logprobs = plain_logprobs(model, prompt, response, TEMPERATURE).detach().numpy()
            mask = (rng.random(length) < 0.8) | (np.arange(length) == 0)
            # What a masked token holds must not matter, even if its ratio would overflow.
            logprobs = np.where(mask, np.minimum(0, logprobs + drift * rng.normal(size=length)), -1e30)
            reward = 1.0 if index in skipped else rng.random()
            tokens = np.array(prompt + response, np.int32)
            group.append(Sample(tokens, logprobs.astype(np.float32), np.zeros(length, np.int32), mask, reward))
        groups.append(group)
    return groups


def plain_loss(model, group):
    total, mean = 0, np.mean([sample.reward for sample in group])
    for sample in group:
        split, mask = -len(sample.logprobs), torch.from_numpy(sample.loss_mask)
        ours = plain_logprobs(model, sample.tokens[:split].tolist(), sample.tokens[split:].tolist(), TEMPERATURE)[mask]
        p, q, advantage = ours.detach().exp(), torch.from_numpy(sample.logprobs)[mask].exp(), sample.reward - mean
        inside = (p - q if advantage > 0 else q - p) <= 0.2
        total = total - ((p / q).clamp(max=2) * advantage * ours)[inside].sum()
    return total


def loss_tokens(groups):
    return sum(sample.loss_mask.sum() for group in groups for sample in group)


def plain_training(batches, last_growth=1):
    model = random_llama(0)
    optimizer, norms = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.1), []
    for groups in batches:
        (sum(plain_loss(model, group) for group in groups) / loss_tokens(groups)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        if groups is batches[-1] and last_growth > 1:
            states = optimizer.state.values()
            usual = sum(state["exp_avg_sq"].sum() for state in states) / (1 - 0.999 ** (len(batches) - 1))
            for state in states:
                state["exp_avg"] /= last_growth
                state["exp_avg_sq"] *= (min(norms[-1], 0.5) ** 2 / usual).clamp(1 / last_growth, 1)
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach().numpy() for name, weight in model.named_parameters()}, norms


def assert_same_update(weights, expected):
    """Relative to the update, since Adam magnifies rounding where a gradient is almost zero."""
    for name, start in random_llama(0).named_parameters():
        update = expected[name] - start.detach().numpy()
        assert np.linalg.norm(weights[name] - expected[name]) < 2e-3 * np.linalg.norm(update), name


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (2, 2, 2, 2), (3, 3, 3, 3), (2, 3, 1, 2)], ids=str)
def test_the_update_is_the_same_on_any_ranks_and_across_resizes(ranks, config, sizes):
    fewer_sequences_than_ranks = make_groups(1, 1, size=2)
    batches = [make_groups(0, 5), fewer_sequences_than_ranks, make_groups(2, 4, skipped=(0, 1, 3)), make_groups(3, 2)]
    ranks.start(config, sizes[0])
    norms = []
    for version, (size, groups) in enumerate(zip(sizes, batches, strict=True)):
        if size != ranks.size:
            ranks.resize(size)
        norms.append(ranks.step(Batch(groups, version, RATE, measure_noise=version < 3)).grad_norm)
    expected, expected_norms = plain_training(batches)
    assert norms == pytest.approx(expected_norms, rel=1e-3)
    assert_same_update(ranks.weights(), expected)


@pytest.mark.parametrize("size", [1, 3])
def test_the_gain_is_that_of_whole_responses_in_units_of_the_reward_on_any_ranks(ranks, config, size):
    groups = make_groups(0, 5, skipped=(1,), drift=0.03)
    model, gains = random_llama(0), []
    for group in groups:
        terms = []
        for sample in group:
            split, others = -len(sample.logprobs), [each.reward for each in group if each is not sample]
            now = plain_logprobs(model, sample.tokens[:split].tolist(), sample.tokens[split:].tolist(), TEMPERATURE)
            ratio = np.exp((now.detach().numpy() - sample.logprobs)[sample.loss_mask].sum())
            terms.append((sample.reward - np.mean(others)) * (ratio - 1) / 2)
        gains.append(np.mean(terms))
    rescaled = [[replace(each, advantage=9 * (each.reward - group[0].reward)) for each in group] for group in groups]
    ranks.start(config, size)
    gain = ranks.step(Batch(rescaled, 2, RATE)).gain
    assert gain[:2] == pytest.approx((np.mean(gains), np.std(gains, ddof=1) / 5**0.5), rel=1e-3)


@pytest.mark.parametrize("size", [1, 2])
def test_adams_moments_are_adapted_when_the_batch_has_grown(ranks, config, size):
    batches = [make_groups(0, 2), make_groups(1, 2), make_groups(2, 16)]
    ranks.start(config, size)
    for version, groups in enumerate(batches):
        ranks.step(Batch(groups, version, RATE, growth=len(groups) / 2))
    assert_same_update(ranks.weights(), plain_training(batches, last_growth=8)[0])
    with pytest.raises(AssertionError):
        assert_same_update(ranks.weights(), plain_training(batches)[0])


def test_resizing_there_and_back_and_offloading_change_no_bit(ranks, config):
    outcomes = []
    for detour in ((), (3, 1, 2)):
        ranks.start(config, 2)
        ranks.step(Batch(make_groups(0, 3), 0, RATE))
        if detour:
            ranks.offload()
        for size in detour:
            ranks.resize(size)
            ranks.offload()
        ranks.step(Batch(make_groups(1, 3), 1, RATE))
        if detour:
            ranks.offload()
        ranks.step(Batch(make_groups(2, 3), 2, RATE))
        outcomes.append(ranks.weights())
    assert all(np.array_equal(outcomes[0][name], outcomes[1][name]) for name in outcomes[0])


def test_a_batch_with_nothing_to_learn_or_a_nan_leaves_weights_and_adam_alone(ranks, config):
    first, last, poisoned = make_groups(0, 3), make_groups(1, 3), make_groups(2, 2)
    poisoned[0][0] = replace(poisoned[0][0], reward=float("nan"))
    ranks.start(config, 2)
    batches = [first, make_groups(2, 3, skipped=(0, 1, 2)), poisoned, last]
    updated = [ranks.step(Batch(groups, version, RATE)).updated for version, groups in enumerate(batches)]
    assert updated == [True, False, False, True]
    assert_same_update(ranks.weights(), plain_training([first, last])[0])


@pytest.mark.parametrize(("count", "size"), [(4, 1), (5, 2)])
def test_the_noise_estimate_matches_brute_force_in_adams_metric(ranks, config, count, size):
    groups, model = make_groups(4, count, skipped=(2,)), random_llama(0)
    per_group = [torch.autograd.grad(plain_loss(model, group), list(model.parameters())) for group in groups]
    gradients = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in per_group]).double()
    gradients /= loss_tokens(groups)
    clip, remembered = min(1, config.max_grad_norm / gradients.sum(dim=0).norm()), 0
    ranks.start(config, size)
    for version in range(3):  # at a rate of 0 the gradient stays the same, while Adam's state grows
        halves = random_halves(count, version)
        first, second = (gradients[half].sum(dim=0) for half in halves)
        squares = first**2 + second**2
        metric = 1 / (0.999 * remembered / clip**2 + 0.001 * squares + 1e-19)
        metric *= squares.sum() / (squares @ metric)
        first, second = (total * count / len(half) for total, half in zip((first, second), halves, strict=True))
        signal = (first * second) @ metric
        variance = (squares @ metric * count**2 - sum(len(half) ** 2 for half in halves) * signal) / count
        noise = ranks.step(Batch(groups, version, 0.0)).noise
        assert noise == pytest.approx([signal.item(), variance.item()], abs=2e-3 * variance.item())
        remembered = 0.999 * remembered + 0.001 * (clip * gradients.sum(dim=0)) ** 2


def test_rescaling_a_few_weights_gradients_leaves_the_noise_scale_alone():
    def noise_scale(scales):
        rng, readings = np.random.default_rng(0), []
        mean = np.where(np.arange(1000) < 10, 0, 0.1)
        for _ in range(50):  # each half sums 16 groups, whose gradients have a variance of 1
            first, second = scales * (16 * mean + 4 * rng.standard_normal((2, 1000))) / 32
            readings.append(noise_for_adam([16, 16], halves_norms(first, second, scales**2 * (mean**2 + 1 / 32), 1.0)))
        signal, variance = np.mean(readings, axis=0)
        return variance / signal

    assert noise_scale(np.ones(1000)) == pytest.approx(101, rel=0.1)
    assert noise_scale(np.where(np.arange(1000) < 10, 30.0, 1.0)) == pytest.approx(101, rel=0.1)


def test_ess_is_1_on_policy_and_otherwise_that_of_the_untruncated_weights(ranks, config):
    ranks.start(config, 2)
    fresh = ranks.step(Batch(make_groups(0, 4, drift=0), 0, 0.0))
    assert fresh.token_weights[0].ess == pytest.approx(1) == fresh.sequence_ess
    assert fresh.logprob_gap < 1e-5

    groups = make_groups(0, 4, drift=1.5)
    stale = ranks.step(Batch(groups, 3, 0.0))
    pairs = [zip(*pair, strict=True) for pair in zip(make_groups(0, 4, drift=0), groups, strict=True)]
    weights = np.exp(np.concatenate([(a.logprobs - b.logprobs)[a.loss_mask] for pair in pairs for a, b in pair]))
    assert weights.max() > 2
    assert list(stale.token_weights) == [3]
    assert pooled(stale.token_weights.values()).ess == pytest.approx(weights.mean() ** 2 / (weights**2).mean(), 1e-4)


def test_mixed_precision_keeps_updates_too_small_for_bfloat16_and_saves_them(ranks, config, tmp_path):
    ranks.start(replace(config, dtype="bfloat16"), 2)
    groups = make_groups(0, 4)
    assert ranks.step(Batch(groups, 0, 1e-6)).grad_norm == pytest.approx(plain_training([groups])[1][0], rel=0.1)
    ranks.save(tmp_path)
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert saved.lm_head.weight is saved.model.embed_tokens.weight
    for before, after in zip(random_llama(0).parameters(), saved.parameters(), strict=True):
        assert 0 < (after - before).abs().max() < 2e-6


@pytest.mark.parametrize("lora", [None, Lora(4, 8)])
def test_a_checkpoint_loads_on_other_ranks_and_training_goes_on_bit_for_bit(ranks, config, tmp_path, lora):
    config, outcomes = replace(config, lora=lora), []
    for through_disk in (False, True):
        ranks.start(config, 0)
        ranks.processes[:3] = ranks.processes[2::-1]  # as after a fault, a process may come back as another rank
        ranks.start(config, 3)
        for version in range(2):
            ranks.step(Batch(make_groups(version, 3), version, RATE))
        if through_disk:
            ranks.take_snapshots()
            ranks.step(Batch(make_groups(5, 3), 2, RATE))  # this and the offload must not show in the files
            ranks.offload()
            checksum = ranks.write_snapshots(str(tmp_path))
            ranks.start(config, 2)
            assert ranks.call("load_checkpoint", str(tmp_path)) == checksum
        else:
            ranks.resize(2)
        ranks.step(Batch(make_groups(2, 3), 2, RATE))
        outcomes.append(ranks.weights())
    assert all(np.array_equal(outcomes[0][name], outcomes[1][name]) for name in outcomes[0])
    assert all(("lora_" in name) == bool(lora) and weight.any() for name, weight in outcomes[0].items())


def test_recomputing_activations_gives_the_same_update(ranks, config):
    batches = [make_groups(0, 3), make_groups(1, 1, size=2)]
    ranks.start(replace(config, activation_checkpointing=True), 3)
    for version, groups in enumerate(batches):
        ranks.step(Batch(groups, version, RATE))
    assert_same_update(ranks.weights(), plain_training(batches)[0])


@pytest.mark.slow
def test_compiled_layers_give_the_same_update(ranks, config):
    batches = [make_groups(0, 3), make_groups(1, 2)]
    ranks.start(replace(config, activation_checkpointing=True, compile=True), 1)
    for version, groups in enumerate(batches):
        ranks.step(Batch(groups, version, RATE))
    assert ranks.all(failed_kernels) == [[]]
    assert_same_update(ranks.weights(), plain_training(batches)[0])


def test_a_rank_that_runs_out_of_memory_frees_its_peer_and_a_smaller_budget_gives_the_same_update(ranks, config):
    first, groups = make_groups(0, 3), make_groups(1, 4)
    ranks.start(config, 2)
    ranks.step(Batch(first, 0, RATE))
    rng = np.random.default_rng(0)
    unalike = [
        [replace(sample, tokens=rng.integers(VOCABULARY, size=len(sample.tokens))) for sample in group]
        for group in groups * 700
    ]
    too_much = Batch(unalike, 1, RATE, micro_batch_tokens=10**6)
    failures = ranks.all(step_with_little_memory, too_much, 100 * 2**20)
    assert failures[0] == "OutOfMemory"
    ranks.join(2, 2)
    ranks.step(Batch(groups, 1, RATE))
    assert_same_update(ranks.weights(), plain_training([first, groups])[0])
