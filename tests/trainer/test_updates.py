"""Minibatches and reuse, on real ranks, against a plain loop."""

from collections import Counter

import numpy as np
import pytest

from tests.trainer.test_rank import RATE, assert_same_update, make_groups, plain_training
from trainer.batch import Batch, StepResult, has_gradient
from trainer.gain import Gain
from trainer.noise import NoiseEstimate
from trainer.updates import LATER_MASKED, Updates


def step(ranks, updates, batch):
    return updates.summed_up(batch, [ranks.step(each) for each in updates.of(batch)])


@pytest.mark.parametrize(("groups", "minibatches"), [(7, 3), (2, 3), (0, 3), (4, 1)])
def test_each_group_is_trained_on_once_in_each_round_and_gradients_are_shared_out(groups, minibatches):
    batch = Batch(make_groups(0, groups, skipped=(0, 3, 6)), 5, RATE, growth=2.0)
    first, *later = batches = Updates(minibatches, reuse=2).of(batch)
    assert Counter(id(group) for each in batches for group in each.groups) == dict.fromkeys(map(id, batch.groups), 2)
    assert len(batches) == 2 * max(1, min(groups, minibatches))
    with_gradient = [sum(map(has_gradient, each.groups)) for each in batches]
    assert with_gradient[0] == max(with_gradient) <= min(with_gradient) + 1
    assert (first.measure_noise, first.growth) == (True, 2.0)
    assert {(each.measure_noise, each.growth, each.version) for each in later} == {(False, 1.0, 5)}


def test_the_updates_are_those_of_a_plain_loop_and_only_the_first_is_measured(ranks, config):
    batch, updates = Batch(make_groups(0, 6), 1, RATE), Updates(minibatches=2, reuse=2)
    ranks.start(config, 2)
    result = step(ranks, updates, batch)
    expected, norms = plain_training([each.groups for each in updates.of(batch)])
    assert_same_update(ranks.weights(), expected)
    assert result.grad_norm == pytest.approx(norms[0], rel=1e-3)
    assert result.computed_tokens == sum(len(sample.tokens) for group in batch.groups for sample in group)
    assert 0 <= result.loss_metrics[LATER_MASKED] < 1

    ranks.start(config, 1)
    alone = ranks.step(updates.of(batch)[0])
    assert result.gain == pytest.approx(alone.gain, rel=1e-3)
    assert result.noise == pytest.approx((alone.noise.signal, 2 * alone.noise.variance), rel=1e-2)


def test_the_gain_stands_for_the_whole_batch_when_few_groups_have_a_gradient():
    batch, updates = Batch(make_groups(0, 8, skipped=range(1, 8)), 1, RATE), Updates(minibatches=4)
    measured = StepResult(True, 1.0, 30, {}, None, None, NoiseEstimate(1.0, 1.0), gain=Gain(0.4, None, 0.08))
    idle = StepResult(False, 0.0, 0, {}, None, None, None)
    result = updates.summed_up(batch, [measured, idle, idle, idle])
    assert (result.updated, result.gain) == (True, (0.1, None, 0.02))


def test_an_update_that_is_not_finite_is_left_out_and_counted(ranks, config):
    groups = make_groups(0, 2)
    groups[1][0].logprobs[:] = np.nan
    ranks.start(config, 1)
    result = step(ranks, Updates(minibatches=2), Batch(groups, 0, RATE))
    expected, norms = plain_training([groups[:1]])
    assert (result.updated, result.refused_updates, result.grad_norm) == (True, 1, pytest.approx(norms[0], rel=1e-3))
    assert_same_update(ranks.weights(), expected)
