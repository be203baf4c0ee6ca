from types import SimpleNamespace

import numpy as np
import pytest

from controller.observation import TrainerReading
from controller.policy import Estimation
from controller.signals.average import Average
from controller.signals.learning import LearningSignals
from controller.signals.online_fit import OnlineFit


def fed(fit, truth, inputs, first_step=1):
    for step, value in enumerate(inputs, first_step):
        features = np.array([[1.0, value]])
        fit = fit.add(features, features @ truth, np.ones(1), step, (4, 40))
    return fit


def test_an_average_forgets_and_takes_a_missing_reading_for_nothing():
    average = Average().add(10, 1, 4).add(None, 2, 4).add(float("nan"), 3, 4)
    assert (average.mean, average.samples, average.step) == (10, 1, 1)
    assert average.add(40, 5, 4).mean == pytest.approx(30)


def test_a_fit_learns_the_shape_from_varied_readings_and_keeps_it_through_a_slowdown_at_one_point():
    fit = fed(OnlineFit((0.1, 0.9)), [3.0, 0.01], np.random.default_rng(0).uniform(100, 900, 150))
    assert fit.coefficients == pytest.approx([3, 0.01], rel=0.05)
    assert fed(fit, [4.5, 0.015], [500] * 25, 151).coefficients == pytest.approx([4.5, 0.015], rel=0.15)


def test_an_absurd_reading_is_ignored_unless_it_lasts():
    fit = fed(OnlineFit((0.5, 0.5)), [1.0, 1.0], [1] * 5)
    assert fed(fit, [1e4, 1e4], [1], 6).coefficients == fit.coefficients
    assert sum(fed(fit, [1e4, 1e4], [1] * 4, 6).coefficients) == pytest.approx(2e4)


def noise_after(steps, noise_groups, batch, seed):
    """Feeds the signals with readings from two half-batches of a gradient with noise in six dimensions."""
    rng, signals = np.random.default_rng(seed), LearningSignals()
    for step in range(1, steps + 1):
        first, second = rng.standard_normal((2, 6)) * (noise_groups / 3 / batch) ** 0.5 + np.eye(6)[0]
        reading = TrainerReading(1, 0, 1, None, {}, first @ second, (first - second) @ (first - second) * batch / 4)
        fresh = SimpleNamespace(staleness_mean=0)
        seen = SimpleNamespace(step=step, trainer=reading, loss_groups=batch, taught=True, batch=fresh)
        signals = signals.observe(seen, Estimation(), 1.0)
    return signals.noise()


@pytest.mark.parametrize(("steps", "batch"), [(1, 512), (2, 8), (5, 64), (40, 64)])
def test_the_noise_scales_interval_covers_the_truth_about_as_often_as_it_claims(steps, batch):
    found = [noise_after(steps, 50, batch, seed) for seed in range(100)]
    assert sum(noise.low <= 50 <= noise.high for noise in found) >= 70
    assert steps < 40 or np.median([noise.high / noise.low for noise in found]) < 2


def test_a_gradient_that_cant_be_told_from_zero_reads_as_a_bound_that_rises_with_the_evidence():
    few, many = ([noise_after(steps, 10**6, 64, seed) for seed in range(20)] for steps in (2, 50))
    assert sum(noise.is_lower_bound for noise in few + many) >= 34
    assert np.median([noise.low for noise in many]) > 3 * np.median([noise.low for noise in few])
    assert LearningSignals().noise() is None
