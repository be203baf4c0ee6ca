"""Collapses, on rewards and entropies that are made up, so that the truth is known."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from controller.watchdog.health import Health
from tests.controller.watching import LAG, first_collapse, seen
from trimtab.live.prompts.history import PromptHistory


def watch(means, entropies=None, groups=8, seed=0):
    """Returns the health after each step. Groups' rewards scatter around each step's mean as binary rewards do."""
    rng, health, history = np.random.default_rng(seed), Health(), []
    for step, mean in enumerate(means, 1):
        entropy = 0.3 if entropies is None else entropies[step - 1]
        history.append(health := health.observe(seen(step, mean + 0.3 * rng.standard_normal(groups), entropy=entropy)))
    return history


@pytest.mark.parametrize("groups", [2, 8, 256])
def test_a_reward_that_stands_still_or_rises_is_never_a_collapse(groups):
    for seed in range(2):
        assert not first_collapse(watch(np.full(2000, 0.4), groups=groups, seed=seed))
        assert not first_collapse(watch(np.minimum(np.linspace(0.1, 2, 500), 0.9), groups=groups, seed=seed))


@pytest.mark.parametrize("seed", range(5))
def test_a_fall_is_noticed_soon_and_the_healthy_step_is_from_before_it(seed):
    history = watch([*np.linspace(0.1, 0.8, 50), *[0.1] * 30, *[0.8] * 30], seed=seed)
    assert 50 < first_collapse(history) <= 58
    assert "the reward fell" in history[79].collapse
    assert 40 <= history[79].healthy_step <= 50 - LAG
    assert history[-1].collapse is None


def test_lost_entropy_is_a_collapse_only_if_it_bought_no_reward():
    entropies = 0.5 ** np.arange(40)
    assert "the entropy fell" in watch(np.full(40, 0.1), entropies)[-1].collapse
    assert watch(np.full(40, 0.1), entropies)[-1].healthy_step == 0
    assert not first_collapse(watch(np.minimum(np.linspace(0.1, 4, 40), 0.9), entropies))


def test_the_trend_comes_with_an_error_that_covers_the_truth():
    trends = [watch(np.arange(30) * 0.01, seed=seed)[-1].reward.trend() for seed in range(40)]
    assert sum(abs(slope - 0.01) < 2 * error for slope, error in trends) >= 35
    assert all(error < 0.004 for _, error in trends)


def test_rewards_that_are_missing_or_not_finite_change_nothing():
    health = watch([0.5] * 10)[-1]
    for rewards in ([], [float("nan")], [float("inf"), 1.0]):
        after = health.observe(seen(11, rewards))
        assert replace(after, teaching=health.teaching) == health


@pytest.mark.parametrize(("chance", "ruined"), [(0.01, False), (0.1, False), (0.6, True)])
def test_a_model_that_stops_earning_anything_has_collapsed_but_rare_rewards_are_no_collapse(chance, ruined):
    rng, health, noticed = np.random.default_rng(0), Health(), []
    for step in range(1, 1000):
        rewards = (rng.random(8) < (0 if ruined and step > 2 else chance)) / 8
        health = health.observe(seen(step, rewards, {"staleness_max": 1}, entropy=0.3))
        noticed += [step] * bool(health.collapse)
    assert (noticed[0] < 20 and health.healthy_step == 0) if ruined else not noticed


def watch_binary(chances, entropies, groups, seed, in_file_order=False):
    rng, health, history = np.random.default_rng(seed), Health(), []
    for step, (chance, entropy, size) in enumerate(np.broadcast(chances, entropies, groups), 1):
        observation = seen(step, rng.binomial(8, chance, size) / 8, {"in_file_order": in_file_order}, entropy=entropy)
        history.append(health := health.observe(observation))
    return history


@pytest.mark.parametrize(
    ("chances", "entropies", "groups"),
    [
        pytest.param([0.95] * 120, 0.95 ** np.arange(120), 16, id="a good model grows sure of itself"),
        pytest.param([0.8] * 3 + [0.5] * 117, 0.3, 64, id="the first batches are easier"),
        pytest.param([0.5] * 120, 0.3, [200] * 60 + [4] * 60, id="the batch is cut"),
    ],
)
def test_a_sound_run_raises_no_alarm(chances, entropies, groups):
    for seed in range(10):
        history = watch_binary(chances, entropies, groups, seed)
        assert not any(health.alarm for health in history)
        assert history[-1].healthy_step > 100


def test_one_lucky_response_does_not_end_a_collapse():
    health = watch_binary([0.1, 0.3, *[0] * 10, 0.02, 0], 0.4, 27, 0)[-1]
    assert health.collapse and health.healthy_step == 0


def test_a_model_that_is_ruined_at_once_has_collapsed_though_it_is_still_right_now_and_then():
    lucky = [6, 7, 0, 0, 1, 2, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 1, 1, 0]  # groups of 8 with any reward, in a real run
    health, history = Health(), []
    for step, groups in enumerate(lucky, 1):
        rewards = [0.125] * groups + [0.0] * (8 - groups)
        history.append(health := health.observe(seen(step, rewards, {"staleness_max": min(step - 1, 1)}, entropy=0.3)))
    assert first_collapse(history) == 8
    assert health.collapse == (
        "only 3 of the last 48 groups got more than the lowest reward, 0, while 13 of the 16 before them did"
    )
    assert health.healthy_step == 0


def test_as_much_reward_from_fewer_prompts_is_no_collapse():
    rng, health = np.random.default_rng(0), Health()
    for step in range(1, 100):
        rewards = rng.binomial(8, 0.15, 64) / 8 if step < 10 else 1.0 * (rng.random(64) < 0.15)
        health = health.observe(seen(step, rewards, entropy=0.3))
        assert not health.alarm


def watch_overtaking(limits, chances, seed, groups=32):
    """Groups that earn anything end early, and the others run until they are cut off. The first to end are trained
    first, unless an older one is due."""
    rng, health, history, in_flight, now = np.random.default_rng(seed), Health(), [], [], 0.0
    for version, (limit, chance) in enumerate(np.broadcast(limits, chances)):
        for earns in rng.random(max(0, groups * (limit + 1) - len(in_flight))) < chance:
            ends = now + (rng.uniform(0.1, 0.7) if earns else rng.uniform(0.95, 1))
            in_flight.append((version, ends, earns * rng.integers(1, 9) / 8))
        in_flight.sort(key=lambda group: (group[0] + limit > version, group[1]))
        (versions, ends, rewards), in_flight = zip(*in_flight[:groups], strict=True), in_flight[groups:]
        now = max(now, *ends) + 0.1
        batch = {"staleness_max": version - min(versions)}
        history.append(health := health.observe(seen(version + 1, rewards, batch, entropy=0.3)))
    return history


@pytest.mark.parametrize("chance", [0.05, 0.15, 0.4])
@pytest.mark.parametrize(("limit", "later_limit"), [(4, 4), (8, 8), (1, 8), (8, 1)])
def test_short_responses_that_overtake_the_long_ones_are_no_collapse(limit, later_limit, chance):
    for seed in range(100, 104):
        assert not first_collapse(watch_overtaking([limit] * 25 + [later_limit] * 45, chance, seed))


@pytest.mark.parametrize("ruined_at", [1, 25, 28])
def test_a_collapse_is_named_while_the_lag_grows(ruined_at):
    history = watch_overtaking([4] * 25 + [8] * 45, [0.4] * ruined_at + [0.01] * (70 - ruined_at), seed=0)
    assert ruined_at < first_collapse(history) <= ruined_at + 20
    assert history[-1].collapse and history[-1].healthy_step <= ruined_at


def watch_skipping(log_odds, seed, rows=200, groups=16, counts_skipped=True):
    """Prompts differ in difficulty, and are skipped by the run's own rule. `log_odds` gives each step's skill."""
    rng, health, history = np.random.default_rng(seed), Health(), []
    ease, skipping = rng.choice([-2.0, 4.0, 4.0], rows) + rng.standard_normal(rows) / 2, PromptHistory(seed)
    turns = (row for _ in count() for row in rng.permutation(rows))
    for step, skill in enumerate(log_odds, 1):
        rewards, skipped = [], []
        while len(rewards) < groups:
            if skipping.skips(row := next(turns)):
                skipped += skipping.stand_ins([row])
                continue
            rewards.append(rng.binomial(8, 1 / (1 + np.exp(-skill - ease[row]))) / 8)
            skipping.add(row, rewards[-1] in (0, 1), rewards[-1])
        batch = {"passed_over_rewards": skipped if counts_skipped else ()}
        history.append(health := health.observe(seen(step, rewards, batch, entropy=0.3)))
    return history


def test_skipping_the_solved_prompts_is_no_collapse():
    rising = np.linspace(1, 1.5, 200)
    assert any(first_collapse(watch_skipping(rising, seed, groups=64, counts_skipped=False)) for seed in range(5))
    for seed in range(5):
        history = watch_skipping(rising, seed, groups=64)
        assert (first_collapse(history), history[-1].healthy_step > 180) == (None, True)


@pytest.mark.parametrize("after", [-3.0, -12.0])
def test_a_real_collapse_is_named_while_most_prompts_are_skipped(after):
    for seed in range(5):
        history = watch_skipping([*np.linspace(1, 4, 200), *[after] * 30], seed)
        assert 200 < first_collapse(history) <= 212
        assert 180 < history[-1].healthy_step <= 200


@pytest.mark.parametrize(("chance", "entropy", "ruined"), [(0.3, 0.4, False), (0.3, 1.5, True), (0.02, 0.3, True)])
def test_unshuffled_prompts_may_get_harder_so_a_fall_needs_a_second_sign(chance, entropy, ruined):
    history = watch_binary([0.8] * 50 + [chance] * 60, [0.3] * 50 + [entropy] * 60, 16, 0, in_file_order=True)
    assert bool(first_collapse(history)) == ruined
    assert history[-1].healthy_step < 50 if ruined else history[-1].healthy_step > 100


def test_a_held_out_fall_is_a_second_sign_too():
    rng, health = np.random.default_rng(0), Health()
    for step, chance in enumerate([0.8] * 50 + [0.3] * 15, 1):
        held_out = {"held_out_reward": chance, "held_out_error": 0.02}
        health = health.observe(seen(step, rng.binomial(8, chance, 16) / 8, {"in_file_order": True}, held_out))
    assert health.collapse and health.healthy_step < 50
