"""The controller's check of its own changes, and what it does about one that lost, under the shipped guards."""

from dataclasses import replace

import numpy as np
import pytest

from controller.control import decide
from controller.decision import Change
from controller.knobs import Knobs
from controller.observation import BatchReading, Observation, SamplerReading, TrainerReading
from controller.policy import Guards, Policy
from controller.review import Review
from controller.state import initial_state
from tests.scenarios import scenario

LIMITS = scenario().limits()
START = Knobs(4, 16, 2, 32)
MOVED = START._replace(trainers=6)
LARGER = START._replace(batch_groups=32)


def observed(seconds, taught=None, skipped=0, gain=None, knobs=START, step=1):
    trainer = TrainerReading(seconds, 0.0, 100, taught_groups=taught, reward_gain=gain, reward_gain_error=0.001)
    batch = BatchReading([[10, 10]] * knobs.batch_groups, 5.0, skipped, 0.0, 0)
    return Observation(step, step * seconds, seconds, knobs, LIMITS, trainer, batch, SamplerReading(), {}, 4)


def reviewed(steps, changes):
    """The checks and the setbacks of a run whose steps are `steps`, with `changes` after the given steps."""
    review, guards, checks = Review(), Guards(), []
    for step, observation in enumerate(steps, 1):
        observation = replace(observation, step=step)
        check, review = review.after_step(observation, guards).verdict(step, guards)
        checks += [check] if check else []
        if step in changes:
            review = review.after_change(observation, Change(changes[step], predicted_gain=0.1), is_reviewed=True)
    return checks, [each.knob for each in review.setbacks]


def verdict(before, after, target=MOVED):
    (check,), setbacks = reviewed([before] * 8 + [after] * 8, {8: target})
    return check.measured_gain, setbacks


def test_steps_that_trained_are_judged():
    assert verdict(observed(1.0, 16), observed(0.2, 16)) == (pytest.approx(4), [])
    assert verdict(observed(0.2), observed(1.0)) == (pytest.approx(-0.8), ["trainers"])


@pytest.mark.parametrize("empty", [{"taught": 0}, {"skipped": 16}])
def test_steps_that_trained_nothing_earn_no_credit_and_undo_no_change(empty):
    assert verdict(observed(1.0, 16), observed(0.2, **empty)) == (None, [])
    assert verdict(observed(0.2, **empty), observed(1.0, 16)) == (None, [])


def test_steps_that_were_fast_because_few_groups_had_a_gradient_give_no_verdict():
    for before, after in [(observed(1.0, 16), observed(0.2, 1)), (observed(0.2, 1), observed(1.0, 16))]:
        (check,), setbacks = reviewed([before] * 8 + [after] * 8, {8: MOVED})
        assert (check.verdict, setbacks) == ("unclear", [])


def test_a_batch_is_judged_by_the_measured_gain_and_never_without_it():
    assert verdict(observed(1.0), observed(5.0, knobs=LARGER), LARGER) == (None, [])
    same_gain = verdict(observed(1.0, gain=0.01), observed(2.0, gain=0.01, knobs=LARGER), LARGER)
    assert same_gain == (pytest.approx(-0.5), [])
    losing = verdict(observed(1.0, gain=0.01), observed(2.0, gain=-0.01, knobs=LARGER), LARGER)
    assert losing == (pytest.approx(-1.5), ["batch_groups"])
    more_gain = verdict(observed(1.0, gain=0.01), observed(2.0, gain=0.03, knobs=LARGER), LARGER)
    assert more_gain == (pytest.approx(0.5), [])


@pytest.mark.parametrize("half_life_steps", [3, 10, 30])
def test_a_gain_that_falls_by_itself_is_no_loss(half_life_steps):
    gains = 0.05 * 0.5 ** (np.arange(16) / half_life_steps)
    (check,), setbacks = reviewed([observed(1.0, gain=gain) for gain in gains], {8: LARGER})
    assert (check.verdict, setbacks) == ("unclear", [])


def test_changes_in_quick_succession_are_each_checked():
    changes = {step: START._replace(concurrency=32 + step) for step in range(4, 40, 4)}
    checks, _ = reviewed([observed(1.0)] * 48, changes)
    assert [check.step for check in checks] == list(changes)


class Wants:
    batch_groups = 16

    def propose(self, observation, signals):
        return {"batch_groups": self.batch_groups}


def test_a_change_that_lost_is_undone_and_rests_through_the_knobs_next_change():
    policy, logic, knobs = Policy(logic="mine.py:Wants"), Wants(), START
    state = initial_state(policy, 16, START)
    made = []
    for step in range(1, 120):
        logic.batch_groups = 16 if step < 9 else 12 if 30 < step < 36 else 32
        observation = observed(knobs.batch_groups / 16, gain=0.01, knobs=knobs, step=step)
        decision, state = decide(policy, replace(observation, time_s=float(step)), state, logic)
        made += [(step, decision.reason, decision.after.batch_groups)] if decision.after != knobs else []
        knobs = decision.after
    (_, _, tried), (undone_at, reason, back), *later = made
    assert (tried, reason, back, later[0][2]) == (32, "undo", 16, 12)
    assert min(step for step, _, batch in later if batch > 16) >= undone_at + policy.guards.undo_rest_steps
