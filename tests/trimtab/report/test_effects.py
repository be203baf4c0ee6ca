"""Whether a change helped, on runs where the answer is known."""

import numpy as np
import pytest

from controller.knobs import Knobs
from controller.model.goodput import Learning
from controller.policy import Guards
from controller.review import Review, Step
from tests.trimtab.report.folders import KNOBS, change, steps, write_run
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


def test_a_larger_batch_gets_only_the_progress_that_the_noise_allows(effects):
    (effect,) = effects(steps([1.0] * 20 + [2.0] * 20, batch_groups=switch(16, 48)))
    assert effect.measured.gain == pytest.approx((48 / 64 / 2) / (16 / 32) - 1)


def test_speed_bought_with_lag_pays_for_its_ess(effects):
    (effect,) = effects(steps([1.0] * 40, ess=switch(1.0, 0.5), noise_scale_groups=switch(16, 32)))
    assert effect.measured.gain == pytest.approx((16 / 48) / (16 / 32) - 1)


def test_speed_bought_with_lag_pays_for_the_tokens_that_the_loss_drops(effects):
    (effect,) = effects(steps([1.0] * 20 + [0.8] * 20, masked_share=switch(0.0, 0.25)))
    assert (effect.measured.gain, effect.verdict) == (pytest.approx(0.5 / 0.8 - 1), "hurt")


def test_a_drift_in_the_noise_estimate_is_not_a_gain(effects):
    (effect,) = effects(steps([1.0] * 40, noise_scale_groups=switch(64, 4)))
    assert effect.measured.gain == pytest.approx(0)


@pytest.mark.parametrize("stretch", [0.6, 1.5])
def test_a_change_in_length_is_not_the_controllers_doing(effects, stretch):
    (effect,) = effects(steps([1.0] * 20 + [stretch] * 20, response_tokens_mean=switch(100, 100 * stretch)))
    assert (effect.measured.length_change, effect.verdict) == (pytest.approx(stretch - 1), "unclear")


def test_the_steps_of_a_move_or_a_fault_are_left_out(effects):
    seconds = [30.0 if step in (21, 22, 26) else 1.0 for step in range(1, 41)]
    faults = [{"step": 25, "time_s": 90, "what": "a sampler died", "recovery_s": 29}]
    (effect,) = effects(steps(seconds, moved=lambda step: step == 22), faults=faults)
    assert effect.measured.gain == pytest.approx(0)


@pytest.mark.parametrize(
    "fields", [{"samplers": switch(3, 2)}, {"noise_scale_groups": None, "batch_groups": switch(16, 32)}]
)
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


def test_the_report_and_the_controllers_review_measure_the_same_gain(effects):
    seconds = np.random.default_rng(0).lognormal(0, 0.2, 41) * ([1.0] * 20 + [4.0] * 21)
    records = steps(seconds.tolist(), batch_groups=switch(16, 32), staleness_mean=0)[:40]
    (effect,) = effects(records)
    before = tuple(Step(16, 1600, each) for each in seconds[1:20])
    after = tuple(Step(32, 3200, each) for each in seconds[21:40])
    review = Review(4, after, before, origin=Knobs(**KNOBS))
    check, undo, _ = review.verdict(Learning(16, 16, rate_scale_bounds=(0.1, 10)), Guards(verify_steps=19))
    assert check.measured_gain == pytest.approx(effect.measured.gain)
    assert (undo.reason, effect.verdict) == ("undo", "hurt")
