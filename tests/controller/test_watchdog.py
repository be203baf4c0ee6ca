"""Warnings, stalls and solved tasks as a user's loop sees them, on made-up signals and on real runs."""

import json

import numpy as np
import pytest

from benchmarks.watchdog import first_verdicts, real_runs
from controller.watchdog.health import Health
from tests.controller.watching import seen
from tests.trimtab.commands import ROOT
from trimtab.control import Controller

GROUPS = 32
STEPS = 140
LEARNS = np.minimum(np.linspace(0.2, 1.6, STEPS), 0.7)
"""It reaches its level at step 51."""


def controller(policy="static"):
    return Controller(policy, knobs={}, fixed={"batch_groups": GROUPS}, quiet=True)


def signals_of(rewards, seed=0, noise=0.05, **others):
    """One mean reward a step. Each of `others` is a function of the step."""
    rng = np.random.default_rng(seed)
    return [
        {"rewards": reward + noise * rng.standard_normal()} | {name: each(step) for name, each in others.items()}
        for step, reward in enumerate(rewards, 1)
    ]


def decisions(steps, loop=None):
    loop = loop or controller()
    return [loop.step(step_s=1, **signals) for signals in steps]


def first(found, **wanted):
    return next((each.step for each in found if wanted.items() <= vars(each).items()), None)


@pytest.mark.parametrize(
    ("signal", "usual", "runaway", "cause"),
    [("entropy", 0.4, 3.0, "the entropy rose"), ("grad_norm", 0.2, 20.0, "the gradient's norm rose")],
)
def test_a_runaway_is_a_warning_for_as_long_as_it_lasts_and_a_spike_is_none(signal, usual, runaway, cause):
    def level(step):
        return 25 * usual if step == 60 else runaway if 80 < step <= 100 else usual

    found = decisions(signals_of(LEARNS, **{signal: level}))
    assert 80 < first(found, alarm="warning") <= 85
    assert all(each.alarm == "warning" and cause in each.alarm_cause for each in found[85:100])
    assert (first(found, alarm="collapse"), found[-1].alarm, found[-1].alarm_cause) == (None, None, None)
    assert sum(cause in (each.warning or "") for each in found) == 1


def test_a_gap_that_runs_away_is_a_warning_unless_it_is_tiny_or_was_always_large():
    def alarm(before, after):
        gaps = signals_of(LEARNS, kl_by_lag=lambda step: {0: (100, before if step < 130 else after)})
        return decisions(gaps)[-1].alarm

    assert [alarm(1e-3, 0.05), alarm(1e-12, 1e-6), alarm(0.1, 0.1)] == ["warning", None, None]


@pytest.mark.parametrize(("step", "reward"), [(1, 0.95), (2, 0.95), (100, 0.95), (20, 100.0)])
def test_one_high_batch_sets_no_best_that_the_run_then_falls_from(step, reward):
    rewards = [0.4] * 220
    rewards[step - 1] = reward
    assert not any(each.alarm for each in decisions(signals_of(rewards, noise=0.03)))


def test_learning_excuses_an_entropy_that_rises_with_the_reward():
    rising = np.linspace(0.1, 0.9, STEPS)
    assert not any(each.alarm for each in decisions(signals_of(rising, entropy=lambda step: 0.2 * 1.015**step)))
    assert decisions(signals_of([0.5] * STEPS, entropy=lambda step: 0.2 * 1.015**step))[-1].alarm == "warning"


@pytest.mark.parametrize("error", [None, 0.015])
@pytest.mark.parametrize("seed", range(3))
def test_a_held_out_reward_that_falls_while_the_training_reward_holds_is_a_warning(error, seed):
    rng = np.random.default_rng(seed + 10)

    def held_out(last):
        def score(step):
            return None if step % 5 else np.interp(step, [0, 50, 70, 130], [0.2, 0.6, 0.6, last]) + rng.normal(0, 0.015)

        return decisions(signals_of(LEARNS, seed, held_out_reward=score, held_out_error=lambda _: error))

    found = held_out(last=0.3)
    assert 80 < first(found, alarm="warning") <= 120 and not first(found, alarm="collapse")
    assert "held-out reward fell" in found[-1].alarm_cause and "training reward held" in found[-1].alarm_cause
    assert not any(each.alarm for each in held_out(last=0.6))


def test_a_held_out_score_counts_once():
    health = Health()
    for step in (1, 2, 3):
        health = health.observe(seen(step, held_out={"held_out_reward": 0.5, "held_out_step": 0}))
    assert health.held_out.samples == 1


def test_the_measured_gain_shows_a_loss_before_a_noisy_reward_does():
    gains = np.array([0.01] * 50 + [-0.01] * 25)
    rng = np.random.default_rng(1)
    steps = signals_of(0.2 + gains.cumsum(), noise=0.2)
    measured = [
        signals | {"reward_gain": rng.normal(gain, 0.005), "reward_gain_error": 0.005}
        for signals, gain in zip(steps, gains, strict=True)
    ]
    found = decisions(measured)
    assert 50 < first(found, alarm="warning") < 70 and "measured gain" in found[-1].alarm_cause
    assert not any(each.alarm for each in decisions(steps))


def test_under_a_warning_the_good_step_stays_and_the_rate_does_not_rise():
    loop = controller("autopilot")
    steps = signals_of([0.5] * 30, grad_norm=lambda step: 0.1 if step < 5 else 50.0, entropy=lambda _: 1.0)
    scales, good_steps = [], []
    for signals in steps:
        if loop.step(step_s=1, step_kl=1e-9 * loop.learning_rate_scale**2, **signals).alarm:
            scales.append(loop.learning_rate_scale)
            good_steps.append(loop.state_dict()["controller"]["signals"]["health"]["healthy_step"])
    assert len(scales) > 20 and max(scales) == scales[0] < 100
    assert max(good_steps) < 5


@pytest.mark.parametrize(("scale", "shift"), [(1e-3, 0), (50, -100), (1, 1000)])
def test_no_verdict_depends_on_the_rewards_scale_or_sign(scale, shift):
    steps = signals_of([*LEARNS, *LEARNS[-40:], *np.linspace(0.7, 0.1, 30)])

    def verdicts(steps):
        return [(each.alarm, each.plateau) for each in decisions(steps)]

    plain = verdicts(steps)
    assert list(dict.fromkeys(plain)) == [(None, None), (None, "stalled"), ("warning", None), ("collapse", None)]
    assert verdicts([{"rewards": signals["rewards"] * scale + shift} for signals in steps]) == plain


def test_any_signal_may_be_missing_at_any_step_and_the_state_may_be_stored():
    rng = np.random.default_rng(0)
    steps = signals_of([*LEARNS[:70], *[0.1] * 20], entropy=lambda _: 0.4, grad_norm=lambda _: 0.2)
    steps = [signals | {"held_out_reward": signals["rewards"]} for signals in steps]
    steps = [{name: value for name, value in signals.items() if rng.random() < 0.6} for signals in steps]
    found = decisions(steps)
    assert 70 < first(found, alarm="warning") < first(found, alarm="collapse") < 85
    loop = controller()
    for signals, decision in zip(steps, found, strict=True):
        loop.load_state_dict(json.loads(json.dumps(loop.state_dict(), allow_nan=False)))
        assert loop.step(step_s=1, **signals).alarm_cause == decision.alarm_cause


@pytest.mark.parametrize("seed", range(3))
def test_a_flat_reward_is_a_stall_and_a_slow_rise_is_none(seed):
    flat = decisions(signals_of([0.4] * 200, seed))
    assert first(flat, plateau="stalled") >= 89 and flat[-1].plateau == "stalled"
    assert not any(each.alarm for each in flat)
    assert not first(decisions(signals_of(np.linspace(0.4, 0.6, 200), seed)), plateau="stalled")


def test_a_stall_ends_when_the_reward_rises_and_any_other_rise_rules_one_out():
    assert decisions(signals_of([0.4] * 150 + [0.6] * 20))[-1].plateau is None
    for rising in (
        {"held_out_reward": lambda step: None if step % 10 else step / 1000},
        {"reward_gain": lambda _: 1e-4, "reward_gain_error": lambda _: 1e-4},
    ):
        assert not first(decisions(signals_of([0.4] * 150, **rising)), plateau="stalled")


def test_a_solved_task_is_named_and_is_no_alarm():
    rng = np.random.default_rng(0)
    chances = np.minimum(np.linspace(0.2, 2, 100), 0.998)
    steps = [{"rewards": rng.binomial(8, each, GROUPS) / 8, "entropy": 1.02 - each} for each in chances]
    found = decisions(steps)
    assert 45 < first(found, plateau="solved") < 75 and found[-1].plateau == "solved"
    assert not any(each.alarm for each in found)
    assert sum("solved" in (each.warning or "") for each in found) == 1


def test_a_model_that_is_certain_after_one_step_has_collapsed():
    rng = np.random.default_rng(0)
    steps = [{"rewards": rng.binomial(1, 0.1, GROUPS), "entropy": 1.5 * (step == 0)} for step in range(25)]
    assert "the entropy fell" in decisions(steps)[-1].alarm_cause


@pytest.mark.parametrize("longest", [300, pytest.param(10**6, marks=pytest.mark.slow)])
def test_real_collapses_raise_an_alarm_and_healthy_runs_seldom_do(longest):
    if not (folder := ROOT.parent / "shared/data/runs").exists():
        pytest.skip("the public data is not beside this checkout")
    runs = [run for run in real_runs(folder) if run.has_rewards and len(run.steps) < longest]
    collapsed, healthy = (
        [first_verdicts(run.steps, run.groups) for run in runs if run.label == label]
        for label in ("collapsed", "healthy")
    )
    assert len(collapsed) == 9 and sum("alarm" in found for found in collapsed) >= 8
    assert not any("collapse" in found for found in healthy)
    assert sum("alarm" in found for found in healthy) <= len(healthy) / 8


def test_a_rare_reward_that_a_few_small_batches_miss_is_no_collapse():
    for seed in range(150):
        rng, health = np.random.default_rng(seed), Health()
        for step in range(1, 13):
            groups = 4 if step < 4 else 12
            health = health.observe(seen(step, rewards=list(rng.gamma(0.25, 0.25, groups))))
            assert not health.collapse
