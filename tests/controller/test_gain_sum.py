"""The run's whole gain, on made-up runs whose expected reward is known."""

import math
from dataclasses import replace

import numpy as np
import pytest

from controller.knobs import Knobs
from controller.observation import BatchReading, Observation, SamplerReading, TrainerReading
from controller.signals.gain_sum import GainSum
from controller.watchdog.health import Health

GROUPS = 16
LEAP = {"drift_loss": 0.3}


def gained(size, error=0.002):
    return {"reward_gain": size, "reward_gain_error": error, "drift_loss": 0.0}


def summed(readings, levels=None, seed=0, limit=2):
    """Each step's groups scatter about its level. Where that is None, the step reports no rewards."""
    rng = np.random.default_rng(seed)
    gains, health = GainSum(), Health()
    for step, reading in enumerate(readings, 1):
        level = levels and levels[step - 1]
        rewards = [] if level is None else rng.normal(level, 0.2, GROUPS).tolist()
        batch = BatchReading([[1]] * GROUPS, 1, 0, 1, 1, rewards=rewards)
        trainer = replace(TrainerReading(1, 0, 1), **reading)
        knobs = Knobs(1, GROUPS, limit, 8, 0)
        observation = Observation(step, step, 1, knobs, None, trainer, batch, SamplerReading(), {}, 1)
        health = health.observe(observation)
        gains = gains.observe(observation, health.reward)
    return gains


def test_without_a_gap_the_rewards_have_no_say():
    """Here the prompts get harder as the model gets better."""
    gains = summed([{}] + [gained(0.01)] * 25, np.linspace(0.8, 0.2, 26).tolist())
    assert gains.whole == pytest.approx((0.25, 0.01))
    assert (gains.steps, gains.bridge.steps) == (25, 0)


def test_a_reading_stands_for_the_steps_just_before_it_but_not_for_those_with_equal_rewards():
    assert summed([gained(0.01), {}, {}, gained(0.02)]).whole == pytest.approx((0.07, math.hypot(0.002, 0.006)))
    assert summed([gained(0.01), {"taught_groups": 0}, gained(0.02)]).whole.size == pytest.approx(0.03)


@pytest.mark.parametrize("leap", [0.5, -0.2])
def test_a_leap_is_bridged_by_the_rewards_on_both_sides_and_the_interval_covers_it(leap):
    rises = np.array([0.005] * 12 + [leap / 4] * 4 + [0.005] * 12)
    levels = (0.3 + rises.cumsum()).tolist()
    found = []
    for seed in range(150):
        noisy = np.random.default_rng([seed, 1]).normal(rises, 0.002)
        readings = [LEAP if 12 <= step < 16 else gained(gain) for step, gain in enumerate(noisy)]
        found.append(summed(readings, levels, seed).whole)
    sizes, errors = np.array(found).T
    assert sizes.mean() == pytest.approx(rises.sum(), abs=0.01)
    assert errors.mean() < 0.2 / math.sqrt(GROUPS), "that is the error of one batch"
    assert np.mean(abs(sizes - rises.sum()) < 1.96 * errors) > 0.92


def test_a_long_wait_for_a_reading_is_bridged_even_if_few_steps_report_rewards():
    """As under TRL, where a generation serves four steps and only the second has a gain."""
    levels = [None if step % 4 else 0.1 + 0.02 * step for step in range(41)]
    gains = summed([gained(0.02) if step % 4 == 1 else {} for step in range(41)], levels, limit=0)
    assert (gains.total, gains.bridge.steps) == (pytest.approx(0.2), 30)
    assert abs(gains.whole.size - 0.8) < 2 * gains.whole.error < 0.25


@pytest.mark.parametrize("gap", [[LEAP], [{}] * 3, [gained(math.inf)], [gained(1e200, 1e200)]])
def test_a_gap_that_no_reward_bridges_makes_the_sum_missing(gap):
    assert summed([gained(0.01), *gap, gained(0.01)]).whole is None


def test_the_rewards_alone_are_no_measured_gain():
    assert summed([{}] * 10, np.linspace(0.2, 0.8, 10).tolist(), limit=0).whole is None
