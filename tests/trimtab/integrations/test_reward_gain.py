"""`RewardGain` against a toy policy whose expected reward is known exactly.

It writes up to three tokens, each from a table by the token before, and stops at token 0.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests import warm
from tests.trimtab.commands import records
from trimtab.control import Controller
from trimtab.errors import InputError
from trimtab.integrations.torch import RewardGain

PROMPTS, GROUP_SIZE = 3, 4
RESPONSES = torch.tensor(list(itertools.product(range(3), repeat=3)))
MASKS = torch.cat([torch.ones(27, 1), (RESPONSES[:, :2] != 0).cumprod(1)], 1).bool()
REWARDS = ((RESPONSES == 2) & MASKS).sum(1) / 3 + 5.0 * torch.arange(PROMPTS)[:, None]  # the prompts differ greatly


def logprobs_at(version):
    """For each prompt, each possible response's log-probabilities. Every version favours token 2 a little more."""
    logits = torch.randn(PROMPTS, 3, 3, generator=torch.Generator().manual_seed(0)) / 2
    logits[..., 2] += 0.1 * version
    before = torch.cat([torch.zeros(27, 1, dtype=torch.int64), RESPONSES[:, :2]], 1)
    return logits.log_softmax(-1)[:, before, RESPONSES]


def expected_reward(version):
    return float((logprobs_at(version).sum(-1).exp() * REWARDS).sum(1).mean())


def batch(seed, groups, lag):
    """The arguments of `add`, for responses of version 0. Their padding holds NaN."""
    draws = torch.Generator().manual_seed(seed)
    prompts = torch.randint(PROMPTS, (groups, 1), generator=draws)
    drawn = logprobs_at(0).sum(-1).exp()[prompts[:, 0]].multinomial(GROUP_SIZE, replacement=True, generator=draws)
    mask = MASKS[drawn].flatten(0, 1)
    now, then = (logprobs_at(version)[prompts, drawn].flatten(0, 1).where(mask, torch.nan) for version in (lag, 0))
    return now.requires_grad_(), then, mask, REWARDS[prompts, drawn]


def measure(*arguments, **named):
    gain = RewardGain()
    gain.add(*arguments, **named)
    return gain.take()


def assert_same(signals, expected):
    assert signals.keys() == expected.keys() >= {"reward_gain", "kl_by_lag"}
    for name, value in expected.items():
        flat = [
            dict(sorted(each.items())).values() if name == "kl_by_lag" else [each] for each in (signals[name], value)
        ]
        np.testing.assert_allclose(*map(list, flat), rtol=1e-6)


@pytest.mark.parametrize("lag", [1, 3])
def test_it_finds_the_true_gain_of_a_step_and_its_interval_covers_it(lag):
    truth = (expected_reward(lag) - expected_reward(0)) / lag
    readings = [measure(*batch(seed, 64, lag), lag=lag) for seed in range(200)]
    gains, errors = (np.array([each[name] for each in readings]) for name in ("reward_gain", "reward_gain_error"))
    assert gains.mean() == pytest.approx(truth, rel=0.04)
    assert 0.88 < np.mean(abs(gains - truth) < 1.96 * errors) < 0.99


def test_micro_batches_split_groups_and_any_form_of_the_lag_give_the_same():
    *tensors, rewards = batch(0, 12, 2)
    whole, gain = measure(*tensors, rewards, lag=2), RewardGain()
    for *part, own in zip(*(each.chunk(3) for each in (*tensors, rewards)), strict=True):
        gain.add(*part, own.tolist(), lag=torch.where(part[2], 2, -7))
    assert_same(gain.take(), whole)
    for rows in torch.randperm(48, generator=torch.Generator().manual_seed(0)).chunk(5):
        ids = [f"prompt {row // GROUP_SIZE}" for row in rows]
        gain.add(*(each[rows] for each in tensors), rewards.flatten()[rows], lag=np.full(len(rows), 2), groups=ids)
    assert_same(gain.take(), whole)
    assert gain.take() == {}


def on_rank(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    *tensors, rewards = batch(0, 12, 2)
    halves = measure(*(each.chunk(2)[rank] for each in (*tensors, rewards)), lag=2)
    rows = torch.arange(rank, 48, 2)
    split = measure(*(each[rows] for each in tensors), rewards.flatten()[rows], lag=2, groups=rows // GROUP_SIZE)
    on_one = measure(*tensors, rewards, lag=2) if rank else RewardGain().take()
    dist.destroy_process_group()
    return halves, split, on_one


def test_two_ranks(tmp_path):
    with ProcessPoolExecutor(2, warm.processes()) as pool:
        results = list(pool.map(on_rank, range(2), [tmp_path / "rendezvous"] * 2))
    for signals in itertools.chain(*results):
        assert_same(signals, measure(*batch(0, 12, 2), lag=2))


def test_where_it_cannot_measure_the_gain_is_missing():
    now, then, mask, rewards = batch(0, 12, 1)
    assert measure(then, then, mask, rewards, lag=0) == {"kl_by_lag": {0: (mask.sum(), 0)}}
    assert measure(now, then, mask, torch.ones_like(rewards), lag=1).keys() == {"kl_by_lag"}
    assert measure(now, then, mask, rewards.where(rewards > 1, torch.nan), lag=1).keys() == {"kl_by_lag"}
    assert measure(now, then, torch.ones_like(mask), rewards, lag=1) == {}
    assert measure(now, then, torch.zeros_like(mask), rewards, lag=1) == {}


def test_the_controller_takes_and_records_all_that_it_returns(tmp_path):
    now, *rest = batch(0, 12, 1)
    signals = measure(now.bfloat16(), *rest, lag=1)
    with Controller(knobs={"batch_groups": 12}, run_folder=tmp_path, quiet=True) as controller:
        controller.step(step_s=1, **signals)
    (step,) = records(tmp_path / "steps.jsonl")
    assert {name: step[name] for name in signals} == signals | {"kl_by_lag": {"1": list(signals["kl_by_lag"][1])}}


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"mask": torch.ones(8, 4)}, r"should all be \(responses, tokens\)"),
        ({"rewards": torch.ones(8)}, "or else give each response's group"),
        ({"rewards": torch.ones(3, 4)}, "8 responses, but 12 rewards"),
        ({"groups": [0, 1]}, "8 responses, but 8 rewards and 2 groups"),
        ({"lag": -1}, "the version now less the sampler's"),
        ({"lag": 1.5}, "lag has the value 1.5"),
        ({"lag": [1, 1]}, r"should be a number, \(8,\) or \(8, 3\)"),
    ],
)
def test_a_wrong_argument_is_refused_and_leaves_no_trace(wrong, cause):
    right = dict(zip(("logprobs", "sampler_logprobs", "mask", "rewards"), batch(0, 2, 1), strict=True), lag=1)
    gain = RewardGain()
    with pytest.raises(InputError, match=cause):
        gain.add(**right | wrong)
    assert gain.take() == {}
