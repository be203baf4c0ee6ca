"""The distance from the start, against the exact KL divergence between two plain models."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.models import VOCABULARY, random_llama
from tests.trainer.test_rank import RATE, TEMPERATURE, make_groups
from trainer.batch import Batch, Sample
from trainer.config import Lora
from trainer.distance import MOST_POSITIONS, MOST_TOKENS, Start, first_responses
from trainer.distance_pass import _priority_sample


@torch.no_grad()
def exact_kl(responses, weights):
    start = random_llama(0)
    now = copy.deepcopy(start)
    for name, weight in now.named_parameters():
        weight.copy_(torch.from_numpy(weights[name]))
    kls = []
    for tokens, compared in responses:
        logits = (model(torch.tensor(tokens[None]).long()).logits[0, -len(compared) - 1 : -1] for model in (start, now))
        p, q = (torch.log_softmax(each[compared] / TEMPERATURE, -1) for each in logits)
        kls += (p.exp() * (p - q)).sum(-1).tolist()
    return np.mean(kls)


def batch_of(groups, prompt_tokens, response_tokens, version=0, rewards=(0, 0, 1, 1)):
    tokens, mask = np.zeros(prompt_tokens + response_tokens, np.int32), np.ones(response_tokens, bool)
    return Batch([[Sample(tokens, mask * 0.0, mask * 0, mask, reward) for reward in rewards]] * groups, version, RATE)


def test_it_is_the_exact_kl_on_any_ranks_and_changes_no_update(ranks, config):
    batches = [Batch(make_groups(version, 4), version, RATE) for version in range(3)]
    outcomes = []
    for measures in (False, True):
        ranks.start(config, 2)
        start = ranks.call("mark_start", batches[0]) if measures else None
        for batch, size in zip(batches, (2, 3, 1), strict=True):
            if size != ranks.size:
                ranks.resize(size)
            ranks.step(batch)
            if start:
                ranks.offload()
                assert ranks.call("kl_from", start) == pytest.approx(exact_kl(start.responses, ranks.weights()), 1e-3)
        outcomes.append(ranks.weights())
    assert start.choices.shape[1] == VOCABULARY
    assert all(np.array_equal(outcomes[0][name], outcomes[1][name]) for name in outcomes[0])


def test_rounding_reads_as_no_distance_with_an_adapter_and_fewer_responses_than_ranks(ranks, config):
    batch = Batch(make_groups(0, 1, size=2), 0, RATE)
    ranks.start(replace(config, dtype="bfloat16", lora=Lora(4, 8), activation_checkpointing=True), 3)
    random_states = ranks.all(torch.get_rng_state)
    start = ranks.call("mark_start", batch)
    assert ranks.call("kl_from", start) == 0
    assert all(map(torch.equal, random_states, ranks.all(torch.get_rng_state)))
    ranks.step(batch)
    assert ranks.call("kl_from", start) > 1e-4
    assert ranks.call("mark_start", Batch([], 0, RATE)) is None


@pytest.mark.parametrize("move", ["a little", "far", "onto a rare token"])
def test_a_few_tokens_of_a_large_vocabulary_give_the_kl(move):
    draws = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(2048, 1000, generator=draws)
    logits[:, -100:] = -torch.inf
    moved = logits + {"a little": 0.1}.get(move, 3.0) * torch.randn(logits.shape, generator=draws)
    if move == "onto a rare token":
        moved = logits.scatter(1, logits[:, :-100].argmin(1, keepdim=True), 15.0)
    p, q = logits.log_softmax(1), moved.log_softmax(1)
    chosen, weights = _priority_sample(p, 64, draws)
    exact = float((p.exp() * (p - q)).nansum())
    assert float((weights * (p - q).gather(1, chosen)).sum()) == pytest.approx(exact, rel=0.03)


def test_what_is_kept_is_bounded_and_compares_only_generated_tokens():
    responses = first_responses(batch_of(500, 1000, 4000))
    assert 0.9 * MOST_TOKENS < sum(len(each.tokens) for each in responses) <= MOST_TOKENS
    assert sum(each.compared.sum() for each in responses) == MOST_POSITIONS
    groups = make_groups(0, 20)
    for response, group in zip(first_responses(Batch(groups, 0, RATE)), groups, strict=True):
        assert np.array_equal(response.compared, group[0].loss_mask)


@pytest.mark.parametrize(("groups", "prompt_tokens", "response_tokens"), [(256, 100, 400), (4, 10, 10), (16, 900, 2)])
def test_the_readings_add_under_a_hundredth_to_the_trainers_work(groups, prompt_tokens, response_tokens):
    batch = batch_of(groups, prompt_tokens, response_tokens)
    start = Start(first_responses(batch), 1.0, *[np.zeros(0)] * 3)
    readings = sum(start.is_due(replace(batch, version=version)) for version in range(320))
    measured = readings * sum(len(each.tokens) for each in start.responses) / 3
    assert 0 < measured < 0.01 * 320 * groups * (prompt_tokens + 4 * response_tokens)
    assert not start.is_due(batch_of(groups, prompt_tokens, response_tokens, version=319, rewards=(1, 1)))
