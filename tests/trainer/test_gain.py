"""The measured gain against a policy whose expected reward is known exactly: each token is right or wrong."""

import numpy as np
import pytest

from trainer.gain import advantage_weights, gain_terms, measured_gain

SIZE = 8


def chance(logit):
    return 1 / (1 + np.exp(-logit))


def measure(rng, logits, lags, reward, groups=64, rounding=0.0):
    """`logits[lag]` has the right token's logit at each place, and `lags` the age of each place's sampler."""
    then, now = chance(logits[lags, np.arange(len(lags))]), chance(logits[0])
    right = rng.random((groups, SIZE, len(lags))) < then
    log_ratios = np.log(np.where(right, now / then, (1 - now) / (1 - then))) + rng.normal(0, rounding, right.shape)
    weights = np.concatenate([advantage_weights(rewards) for rewards in reward(right)])
    terms = gain_terms(log_ratios.ravel(), np.tile(lags, groups * SIZE), np.full(groups * SIZE, len(lags)), weights)
    return measured_gain(terms.reshape(groups, SIZE, -1).sum(axis=1), groups)


def steady(start, step, tokens):
    return np.repeat(start - step * np.arange(8)[:, None], tokens, axis=1)


def all_right(right):
    return right.prod(axis=-1).astype(float)


def first_right(right):
    return right[..., 0].astype(float)


@pytest.mark.parametrize(
    "lags", [[2, 2, 2, 2], [4, 3, 2, 1], [2, 1, 0, 0]], ids=["one version", "several", "partly fresh"]
)
def test_the_gain_of_one_step_is_found_and_its_interval_covers_it(lags):
    rng, logits = np.random.default_rng(0), steady(1.0, 0.01, 4)
    truth = chance(logits[0]).prod() - chance(logits[1]).prod()
    found = np.array([measure(rng, logits, np.array(lags), all_right)[:2] for _ in range(300)])
    assert found[:, 0].mean() == pytest.approx(truth, rel=0.05)
    assert 0.7 < np.mean(np.abs(found[:, 0] - found[:, 0].mean()) < 1.28 * found[:, 1]) < 0.88


def test_thousands_of_drifting_tokens_and_rounding_widen_the_error_and_leave_no_bias():
    """The ratio of a whole response has a logarithm with a variance of about 12 here, and could not be averaged."""
    rng, logits = np.random.default_rng(0), steady(0.0, 0.8, 2000)
    logits[1, 1:] = logits[0, 1:] + rng.normal(0, 0.15, 1999)
    truth = chance(logits[0, 0]) - chance(logits[1, 0])
    found = np.array([measure(rng, logits, np.ones(2000, int), first_right, 32, 0.02)[:2] for _ in range(20)])
    assert found[:, 1].mean() < 0.15
    assert abs(found[:, 0].mean() - truth) < 3 * found[:, 1].mean() / 20**0.5


def test_a_step_that_only_shakes_a_good_model_is_a_loss_and_all_of_it_is_drift_loss():
    rng, logits = np.random.default_rng(0), steady(3.0, 0.0, 4)
    logits[0] += [0.5, -0.5, 0.5, -0.5]
    truth = chance(logits[0]).prod() - chance(logits[1]).prod()
    gain = measure(rng, logits, np.ones(4, int), all_right, groups=20_000)
    assert truth < 0
    assert (gain.reward_gain, gain.drift_loss) == pytest.approx((truth, -truth), rel=0.15)


@pytest.mark.parametrize(
    ("lags", "reward", "groups", "rounding"),
    [
        ([0] * 4, all_right, 16, 0.01),
        ([1] + [0] * 9, first_right, 16, 0),
        ([2] * 4, lambda right: np.ones(right.shape[:2]), 16, 0),
        ([2] * 4, all_right, 1, 0),
        ([2] * 4, all_right, 16, np.nan),
    ],
    ids=["no lag", "hardly any lag", "equal rewards", "one group", "not a number"],
)
def test_what_the_batch_cannot_show_is_missing(lags, reward, groups, rounding):
    logits = steady(1.0, 0.01, len(lags))
    assert measure(np.random.default_rng(0), logits, np.array(lags), reward, groups, rounding) is None


def test_a_leap_that_the_old_samples_cannot_describe_gives_a_drift_loss_and_no_gain():
    gain = measure(np.random.default_rng(0), steady(-2.0, -2.5, 4), np.full(4, 2), all_right)
    assert gain.reward_gain is None and abs(gain.drift_loss) > 0.1


def test_tokens_that_any_weights_are_sure_of_do_not_hide_a_leap():
    logits = steady(12.0, 0.0, 500)
    logits[:, 0] = steady(-2.0, -2.5, 1)[:, 0]
    assert measure(np.random.default_rng(0), logits, np.full(500, 2), first_right, 16).reward_gain is None


def test_a_noisy_drift_loss_of_long_responses_is_no_leap():
    """Leaving out the steps whose drift loss happens to be large would leave out those that read highest."""
    rng, logits = np.random.default_rng(0), steady(0.0, 0.4, 300)
    logits[1, 1:] = rng.normal(0, 0.8, 299)
    found = [measure(rng, logits, np.ones(300, int), first_right, 2) for _ in range(20)]
    assert max(abs(gain.drift_loss) for gain in found) > 0.5
    assert None not in [gain.reward_gain for gain in found]


def test_what_two_tokens_that_have_both_moved_far_gain_together_is_found():
    rng, logits = np.random.default_rng(0), steady(-0.6, 0.8, 2)
    truth = chance(logits[0]).prod() - chance(logits[1]).prod()
    gain = measure(rng, logits, np.ones(2, int), all_right, groups=4000)
    assert gain.reward_gain == pytest.approx(truth, rel=0.1)
