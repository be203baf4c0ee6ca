"""Whether a change helped, on runs where the answer is known."""

import numpy as np
import pytest

from tests.trimtab.report.folders import change, steps, write_run
from trimtab.report.effects import effects_of
from trimtab.report.run import load_runs


@pytest.fixture
def effects(tmp_path):
    def of(records, decisions=None, **files):
        decisions = decisions or [change(20, concurrency=64)]
        return effects_of(load_runs([write_run(tmp_path / "run", steps=records, decisions=decisions, **files)])[0])

    return of


def switch(before, after):
    return lambda step: before if step <= 20 else after


@pytest.mark.parametrize(("after_s", "verdict"), [(0.5, "helped"), (1.0, "unclear"), (2.0, "hurt")])
def test_the_gain_is_the_change_in_speed(effects, after_s, verdict):
    (effect,) = effects(steps([1.0] * 20 + [after_s] * 20))
    assert (effect.measured.gain, effect.verdict) == (pytest.approx(1 / after_s - 1), verdict)


def gains(before, after, error=0.0005):
    """The fields of a run whose measured gain a step changes at step 20, and shows that after a lag of 2."""
    noise = np.random.default_rng(0).normal(0, error, 41)
    return {
        "reward_gain": lambda step: (before if step <= 21 else after) + noise[step],
        "reward_gain_error": error,
        "staleness_mean": 2,
    }


@pytest.mark.parametrize("setting", [{"batch_groups": 48}, {"max_staleness": 8}])
@pytest.mark.parametrize(("gain_after", "verdict"), [(0.02, "helped"), (0.005, "unclear"), (0.001, "hurt")])
def test_a_change_of_learning_is_judged_by_the_measured_gain_a_second(effects, setting, gain_after, verdict):
    (effect,) = effects(steps([1.0] * 20 + [0.5] * 20, **gains(0.01, gain_after)), [change(20, **setting)])
    assert (effect.pace.verdict, effect.verdict) == ("helped", verdict)
    assert effect.measured.low < 2 * gain_after / 0.01 - 1 < effect.measured.high


def test_a_change_of_the_rate_is_judged_by_the_gain_and_does_not_cut_short_the_timing_of_another(effects):
    rate = change(20) | {"rate_change": {"before": 1e-6, "after": 2e-6, "message": "room to rise"}}
    concurrency, of_rate = effects(steps([1.0] * 40, **gains(0.01, 0.02)), [change(8, concurrency=64), rate])
    assert (of_rate.verdict, of_rate.pace, concurrency.verdict) == ("helped", None, "unclear")


@pytest.mark.parametrize("fields", [{}, gains(0.0, 0.01), {"progress": lambda step: step**2}])
def test_without_a_clear_gain_before_no_formula_stands_in_for_it(effects, fields):
    (effect,) = effects(steps([1.0] * 40, batch_groups=switch(16, 48), **fields), [change(20, batch_groups=48)])
    assert (effect.verdict, effect.gain, effect.pace.gain) == ("unclear", None, pytest.approx(2))


@pytest.mark.parametrize("slope", [-0.0004, 0.0004])
def test_a_gain_that_rises_or_falls_by_itself_is_not_the_changes_doing(effects, slope):
    records = steps([1.0] * 40, reward_gain=lambda step: 0.01 + slope * (step - 20), reward_gain_error=0.0002)
    (effect,) = effects(records, [change(20, max_staleness=8)])
    assert (abs(effect.measured.gain) > 0.5, effect.verdict) == (True, "unclear")


@pytest.mark.parametrize("stretch", [0.6, 1.5])
@pytest.mark.parametrize("power", [0, 1, 1.5])
def test_a_change_in_length_is_not_the_controllers_doing(effects, stretch, power):
    (effect,) = effects(steps([1.0] * 20 + [stretch**power] * 20, response_tokens_mean=switch(100, 100 * stretch)))
    assert (effect.measured.length_change, effect.verdict) == (pytest.approx(stretch - 1), "unclear")


def test_the_steps_of_a_move_or_a_fault_are_left_out(effects):
    seconds = [30.0 if step in (21, 22, 26) else 1.0 for step in range(1, 41)]
    faults = [{"step": 25, "time_s": 90, "what": "a sampler died", "recovery_s": 29}]
    (effect,) = effects(steps(seconds, moved=lambda step: step == 22), faults=faults)
    assert effect.measured.gain == pytest.approx(0)


@pytest.mark.parametrize("fields", [{"samplers": switch(3, 2)}, {"rollbacks": switch(0, 1)}])
def test_what_cannot_be_compared_is_unmeasured(effects, fields):
    assert effects(steps([1.0] * 20 + [2.0] * 20, **fields))[0].verdict == "unmeasured"


def test_changes_close_together_share_one_measurement(effects):
    decisions = [change(step, concurrency=64) for step in (19, 20, 39)]
    together, last = effects(steps([1.0] * 20 + [0.5] * 20), decisions)
    assert ([each.step for each in together.changes], together.measured.gain) == ([19, 20], pytest.approx(1))
    assert last.verdict == "unmeasured"


def test_noise_alone_seldom_gets_a_verdict(effects):
    seconds = np.random.default_rng(0).lognormal(0, 0.3, 10_000).tolist()
    found = effects(steps(seconds), [change(step, concurrency=64) for step in range(10, 9995, 10)])
    assert sum(each.verdict == "unclear" for each in found) > 0.92 * len(found)
    assert np.mean([each.measured.low < 0 < each.measured.high for each in found]) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize(
    "untaught",
    [
        {"taught_groups": switch(16, 0), "updated": True},  # a KL term gives every step an update
        {"updated": switch(True, False)},
        {"groups": 16, "skipped_groups": switch(0, 16)},
        {"update_kl": switch([1e-3, 0.0], [0.0, 0.0])},
        {"taught_groups": switch(16, 1)},
        {"taught_groups": lambda step: 16 * (step % 5 == 0)},
    ],
)
def test_steps_that_are_fast_because_they_train_nothing_are_no_gain(effects, untaught):
    assert effects(steps([1.0] * 20 + [0.2] * 20, **untaught))[0].verdict == "unmeasured"


def test_a_few_empty_steps_are_left_out_and_fewer_gradients_explain_a_faster_step(tmp_path):
    def effect(name, seconds, taught):
        records, decisions = steps(seconds, taught_groups=taught), [change(20, concurrency=64)]
        return effects_of(load_runs([write_run(tmp_path / name, steps=records, decisions=decisions)])[0])[0]

    empty = (25, 30, 35, 36)
    some = effect("some", [0.01 if step in empty else 1.0 for step in range(1, 41)], lambda n: 16 * (n not in empty))
    fewer = effect("fewer", [1.0] * 20 + [0.65] * 20, switch(16, 10))
    assert (some.measured.gain, fewer.verdict) == (pytest.approx(0), "unclear")


@pytest.mark.parametrize("resumed_at", [18, 20, 22])
def test_no_change_is_measured_across_a_resume(effects, resumed_at):
    seconds = [1.0] * resumed_at + [0.5] * (40 - resumed_at)
    resumes = [{"step": resumed_at, "changed": {"train.learning_rate": [1e-6, 1e-5]}, "comparable": True}]
    assert effects(steps(seconds), resumes=resumes)[0].verdict == "unmeasured"
