"""The controller's check of its own changes, when steps train nothing."""

import pytest

from controller.knobs import Knobs
from controller.model.goodput import Learning
from controller.observation import BatchReading, Observation, SamplerReading, TrainerReading
from controller.policy import Guards
from controller.review import Review
from tests.scenarios import scenario

LIMITS = scenario().limits()


def observed(seconds, taught=None, skipped=0):
    trainer = TrainerReading(seconds, 0.0, 100, taught_groups=taught)
    batch = BatchReading([[10, 10]] * 16, 5.0, skipped, 0.0, 0)
    return Observation(1, 0.0, seconds, Knobs(4, 16, 2, 32), LIMITS, trainer, batch, SamplerReading(), {}, 4)


def verdict(before, after):
    review, guards = Review(), Guards()
    for _ in range(guards.verify_steps):
        review = review.after_step(before, guards)
    review = review.after_change(before, 0.1)
    for _ in range(guards.verify_steps):
        review = review.after_step(after, guards)
    check, undo, _ = review.verdict(Learning(16, 16), guards)
    return check.measured_gain, undo and undo.reason


def test_steps_that_trained_are_judged():
    assert verdict(observed(1.0, 16), observed(0.2, 16)) == (pytest.approx(4), None)
    assert verdict(observed(0.2), observed(1.0)) == (pytest.approx(-0.8), "undo")


@pytest.mark.parametrize("empty", [{"taught": 0}, {"skipped": 16}, {"taught": 1}])
def test_steps_that_trained_nothing_earn_no_credit_and_undo_no_change(empty):
    assert verdict(observed(1.0, 16), observed(0.2, **empty)) == (None, None)
    assert verdict(observed(0.2, **empty), observed(1.0, 16)) == (None, None)
