"""The gate's law, on supplied time."""

from dataclasses import replace

import pytest

from controller.decision import Change
from controller.gate import Gate
from controller.policy import Policy
from tests.controller.test_review import LARGER, MOVED, observed

STEP_S = 10.0


def steps_until_it_passes(changes, gate=Gate(has_moved=True), remaining_s=None):  # noqa: B008
    for step, change in enumerate(changes, 1):
        observation = replace(observed(STEP_S, step=step), remaining_s=remaining_s)
        weighed, gate = gate.weigh("rule", change, Policy(), observation, STEP_S)
        if not weighed.is_blocked:
            return step
    return None


@pytest.mark.parametrize(("gain", "pause_s"), [(1.0, 0.0), (0.02, 0.0), (0.25, 9.0), (0.25, 300.0)])
def test_a_change_is_made_once_the_gain_forgone_covers_its_cost(gain, pause_s):
    guards = Policy().guards
    needed_s = guards.payback_factor * (pause_s + guards.change_cost_steps * STEP_S)
    forgone_a_step_s = STEP_S * gain / (1 + gain)
    steps = steps_until_it_passes([Change(MOVED, sure_gain=gain, pause_s=pause_s)] * 1000)
    assert (steps - 1) * forgone_a_step_s < needed_s <= steps * forgone_a_step_s + 1e-6


def test_a_wish_that_keeps_turning_round_or_has_no_gain_never_passes():
    more, fewer = (Change(MOVED, reason, sure_gain=0.25, pause_s=9.0) for reason in ("more_trainers", "more_samplers"))
    assert steps_until_it_passes(([more] * 5 + [fewer] * 5) * 20) is None
    assert steps_until_it_passes([Change(LARGER, sure_gain=-0.01), Change(LARGER, sure_gain=0.0)] * 100) is None


def test_a_move_that_the_time_left_cannot_repay_is_not_made():
    move = Change(MOVED, sure_gain=0.25, pause_s=9.0)
    assert steps_until_it_passes([move] * 100, remaining_s=50.0) is None
    assert steps_until_it_passes([move] * 100, Gate(), remaining_s=50.0) is None


def test_only_the_first_move_has_a_head_start():
    move = Change(MOVED, sure_gain=0.5, pause_s=9.0)
    assert steps_until_it_passes([move] * 100, Gate()) == 1 < steps_until_it_passes([move] * 100)
