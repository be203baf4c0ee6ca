"""What every engine must do. The vLLM half runs against a real vLLM, under `make test-vllm`."""

import itertools

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from sampler.engine import EngineConfig
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from sampler.vllm_engine import VllmEngine
from tests.models import VOCABULARY, plain_logprobs, random_llama
from trainer.logprobs import token_logprobs

TEMPERATURE = 0.6
STOP = 5
OLD, NEW = random_llama(0).requires_grad_(False), random_llama(1).requires_grad_(False)
versions = itertools.count(1)


def config(model):
    return EngineConfig(model, "cpu", "float32", TEMPERATURE, frozenset({STOP}), 256, 64, cpu_kv_cache_gb=0.1)


@pytest.fixture(scope="module", params=[TorchEngine, pytest.param(VllmEngine, marks=pytest.mark.vllm)])
def shared_engine(request, tiny_model):
    return request.param(config(tiny_model))


@pytest.fixture
def engine(shared_engine):
    shared_engine.hand_over()
    shared_engine.concurrency = 64
    load(shared_engine, OLD)
    return shared_engine


def load(engine, model):
    engine.load_weights(model.named_parameters(), next(versions))
    return engine.version


def submit(engine, count, max_tokens=24, prompt=None):
    prompts = [prompt or [(7 * i + j) % VOCABULARY for j in range(3 + 5 * (i // 2 % 7))] for i in range(count)]
    rollouts = [Rollout(0, index, prompt, max_tokens) for index, prompt in enumerate(prompts)]
    for rollout in rollouts:
        engine.submit(rollout)
    return rollouts


def drain(engine):
    steps = []
    while engine.busy:
        steps.append(engine.step())
    return steps


def assert_sampled_from(model, rollout, start=0):
    expected = plain_logprobs(model, rollout.prompt, rollout.tokens, TEMPERATURE)
    assert list(rollout.logprobs[start:]) == pytest.approx(expected[start:].tolist(), abs=2e-3)


def test_at_lag_0_the_trainer_agrees_despite_temperature_and_the_models_own_top_p(engine):
    engine.concurrency = 5  # so that rollouts join a batch that is under way
    rollouts = submit(engine, 16, max_tokens=90)
    drain(engine)
    for rollout in rollouts:
        ours = token_logprobs(OLD, [np.array(rollout.context)], [np.array(rollout.loss_mask, bool)], TEMPERATURE)
        assert list(rollout.logprobs) == pytest.approx(ours.tolist(), abs=2e-3)
        assert_sampled_from(OLD, rollout)


def test_tokens_are_drawn_from_the_whole_distribution(engine):
    rollouts = submit(engine, 1500, max_tokens=1, prompt=[1, 2, 3])
    drain(engine)
    expected = torch.softmax(OLD(torch.tensor([[1, 2, 3]])).logits[0, -1] / TEMPERATURE, -1)
    drawn = torch.bincount(torch.tensor([rollout.tokens[0] for rollout in rollouts]), minlength=VOCABULARY) / 1500
    assert (drawn - expected).abs().sum() / 2 < 0.09
    assert (drawn > 0).sum() > 10


def test_each_rollout_ends_once_at_a_stop_token_or_its_limit(engine):
    rollouts = submit(engine, 60)
    finished = [rollout for step in drain(engine) for rollout in step.finished]
    assert sorted(map(id, finished)) == sorted(map(id, rollouts))
    assert {len(rollout.tokens) == 24 for rollout in rollouts} == {True, False}
    for rollout in rollouts:
        assert STOP not in rollout.tokens[:-1]
        assert rollout.tokens[-1] == STOP or len(rollout.tokens) == 24
        assert len(rollout.tokens) == len(rollout.logprobs) == len(rollout.versions) == len(rollout.loss_mask)


def test_a_rollout_that_spans_an_update_names_the_weights_of_each_token(engine):
    old, rollouts = engine.version, submit(engine, 8)
    for _ in range(6):
        engine.step()
    new = load(engine, NEW)
    drain(engine)
    spanning = [rollout for rollout in rollouts if len(rollout.tokens) > 6]
    assert spanning
    for rollout in spanning:
        assert list(rollout.versions) == [old] * 6 + [new] * (len(rollout.tokens) - 6)
        cache, tokens, cut = DynamicCache(), torch.tensor([rollout.context[:-1]]), len(rollout.prompt) + 5
        before = OLD(tokens[:, :cut], None, None, cache).logits[0, len(rollout.prompt) - 1 :]
        after = NEW(tokens[:, cut:], None, None, cache).logits[0]  # new weights over the old KV cache
        expected = torch.log_softmax(torch.cat([before, after]) / TEMPERATURE, -1)
        assert list(rollout.logprobs) == pytest.approx(
            expected[range(len(expected)), list(rollout.tokens)].tolist(), abs=2e-3
        )


def test_a_prefix_cached_under_old_weights_never_serves_a_new_request(engine):
    prompt = [index % VOCABULARY for index in range(200)]  # longer than one block of vLLM's cache
    submit(engine, 4, prompt=prompt)
    engine.step()
    load(engine, NEW)
    (fresh,) = submit(engine, 1, prompt=prompt)
    drain(engine)
    assert_sampled_from(NEW, fresh)


def test_a_version_that_is_loaded_twice_as_after_a_rollback_shares_no_prefix(engine):
    prompt = [index % VOCABULARY for index in range(200)]
    submit(engine, 1, prompt=prompt)
    drain(engine)
    engine.load_weights(NEW.named_parameters(), engine.version)
    (fresh,) = submit(engine, 1, prompt=prompt)
    drain(engine)
    assert_sampled_from(NEW, fresh)


def play(engine, episode, observation):
    """Take one more turn, and return the tokens that were prefilled for it."""
    if episode.tokens:
        episode.add_observation(observation)
    engine.submit(turn := Rollout(0, 0, episode.context, 4, is_turn=True, prefix_tag=episode.prefix_tag))
    prefilled = sum(step.prefill_tokens for step in drain(engine))
    episode.add_turn(turn)
    return turn, prefilled


def test_an_episode_reuses_its_prefix_over_five_turns_and_the_trainer_agrees(engine):
    episode = Rollout(0, 0, [index % VOCABULARY for index in range(190)], 66)
    first, *later = [play(engine, episode, [9, 8, 7, 6, 11])[1] for _ in range(5)]
    assert (first, max(later) < 110) == (190, True)  # vLLM reuses whole blocks, which on CPU have 128 tokens
    mask = np.array(episode.loss_mask, bool)
    ours = token_logprobs(OLD, [np.array(episode.context)], [mask], TEMPERATURE)
    assert ((~mask).sum(), np.array(episode.logprobs)[mask]) == (20, pytest.approx(ours.numpy(), abs=2e-3))


def test_an_episode_keeps_its_prefix_through_an_update_but_not_through_a_sleep(engine):
    episode, old = Rollout(0, 0, [index % VOCABULARY for index in range(190)], 66), engine.version
    play(engine, episode, [])
    new = load(engine, NEW)
    assert play(engine, episode, [9, 8])[1] < 110
    assert (episode.versions[0], episode.versions[-1]) == (old, new)
    engine.sleep()
    engine.wake()
    load(engine, NEW)
    turn, prefilled = play(engine, episode, [7])
    assert prefilled == len(turn.prompt)
    assert_sampled_from(NEW, turn)


def test_a_seed_gives_the_same_draws_again(engine):
    drawn = []
    for seed in (5, 6, 5):
        engine.reseed(seed)
        (rollout,) = submit(engine, 1, prompt=[1, 2, 3])
        drain(engine)
        drawn.append(rollout.tokens)
    assert drawn[0] == drawn[2] != drawn[1]


def test_a_stop_string_ends_a_rollout_at_the_token_that_completes_it(engine):
    def decode(tokens):
        return "".join("ab"[token % 2] for token in tokens)

    engine.decode_with(decode)
    rollouts = submit(engine, 40)
    for rollout in rollouts:
        rollout.stop = ("bbab",)
    assert len([rollout for step in drain(engine) for rollout in step.finished]) == 40
    stopped = [decode(rollout.tokens).endswith("bbab") for rollout in rollouts]
    assert 5 < sum(stopped) < 40
    for rollout, at_string in zip(rollouts, stopped, strict=True):
        assert "bbab" not in decode(rollout.tokens[:-1])
        assert rollout.cut_off == (not at_string and rollout.tokens[-1] != STOP)
        assert_sampled_from(OLD, rollout)


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 2), (0.3, None)])
def test_top_p_and_top_k_leave_only_the_likeliest_tokens(engine, top_p, top_k):
    rollouts = [Rollout(0, index, [1, 2, 3], 1, temperature=1.0, top_p=top_p, top_k=top_k) for index in range(200)]
    for rollout in rollouts:
        engine.submit(rollout)
    drain(engine)
    chances, tokens = OLD(torch.tensor([[1, 2, 3]])).logits[0, -1].softmax(0).sort(descending=True)
    allowed = top_k or int((chances.cumsum(0) < top_p).sum()) + 1
    assert {rollout.tokens[0] for rollout in rollouts} == set(tokens[:allowed].tolist())


def test_a_greedy_rollout_runs_beside_sampled_ones(engine):
    sampled, greedy = submit(engine, 3), Rollout(1, 0, [1, 2, 3], 8, temperature=0.0)
    engine.submit(greedy)
    drain(engine)
    assert OLD(torch.tensor([greedy.context])).logits[0, 2:-1].argmax(-1).tolist() == list(greedy.tokens)
    assert_sampled_from(OLD, sampled[0])


def test_a_group_shares_its_prefill(engine):
    engine.concurrency = 1
    submit(engine, 4, max_tokens=2, prompt=[index % VOCABULARY for index in range(200)])
    assert 200 <= sum(step.prefill_tokens for step in drain(engine)) < 600


def test_unfinished_rollouts_move_to_another_engine_and_back(engine, tiny_model):
    other = TorchEngine(config(tiny_model))
    engine.concurrency = 4
    rollouts = submit(engine, 8)
    for source, target in ((engine, other), (other, engine)):
        for _ in range(4):
            source.step()
        for rollout in source.hand_over():
            target.submit(rollout)
        assert not source.busy
    drain(engine)
    assert any(set(rollout.versions) == {0, engine.version} for rollout in rollouts)
    for rollout in rollouts:
        assert rollout.tokens[-1] == STOP or len(rollout.tokens) == 24
        assert_sampled_from(OLD, rollout)


def test_after_sleep_it_samples_only_once_it_has_weights_again(engine):
    submit(engine, 2)
    with pytest.raises(RuntimeError, match="hand them over"):
        engine.sleep()
    engine.hand_over()
    engine.sleep()
    engine.wake()
    (rollout,) = submit(engine, 1)
    with pytest.raises(RuntimeError, match="no weights"):
        engine.step()
    load(engine, NEW)
    drain(engine)
    assert_sampled_from(NEW, rollout)


def test_loaded_weights_can_be_read_back(engine):
    load(engine, NEW)
    sent = dict(NEW.named_parameters())
    read_back = {name: weight for name, weight in engine.read_back_weights() if name in sent}
    assert {"model.embed_tokens.weight", "model.norm.weight"} <= read_back.keys()
    for name, weight in read_back.items():
        assert torch.equal(weight[: len(sent[name])], sent[name])
        assert not weight[len(sent[name]) :].any()


def test_readings_follow_the_load_and_the_concurrency(engine):
    engine.concurrency = 3
    rollouts = submit(engine, 7, prompt=[1, 2, 3, 4])
    steps = drain(engine)
    assert (steps[0].running, steps[0].kv_tokens) == (3, 3 * 5)
    assert max(step.running for step in steps) == 3
    assert sum(step.running for step in steps) == sum(len(rollout.tokens) for rollout in rollouts)
    assert all(step.kv_tokens <= engine.kv_capacity_tokens for step in steps)


def test_a_rollout_that_could_outgrow_the_context_is_refused(engine):
    with pytest.raises(ValueError, match="at most 256 tokens"):
        submit(engine, 1, max_tokens=250, prompt=[1] * 7)
