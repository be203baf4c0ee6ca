"""Policies with the keys of an earlier release."""

import tomllib

import pytest

from controller.policy import Policy
from controller.retired import RETIRED
from tests.release.frozen import FROZEN, values
from tests.scenarios import scenario
from trimtab.config.policy_file import load_policy, policy_warnings


@pytest.mark.parametrize("release", ["0f06efd", "d3a4807"])
def test_a_stored_policy_with_the_old_defaults_needs_no_note(release):
    path = FROZEN / release / "simulated-run/policy.toml"
    assert set(values(tomllib.loads(path.read_text()))) & set(RETIRED)
    assert load_policy(str(path)).retired_note is None


def test_the_users_own_values_are_migrated_or_named_in_one_note():
    given = {
        "guards": {"persist_steps": 8, "cooldown_steps": 4, "payback_factor": 3.0},
        "planner": {"staleness_tolerance": 0.02},
        "tune": {"guards": {"min_gain": [0.01, 0.02]}, "planner.staleness_tolerance": [0.01, 0.02]},
    }
    policy = Policy.model_validate(given)
    assert (policy.guards.payback_factor, policy.planner.tolerance) == (3.0, pytest.approx(0.006))
    assert policy.tune == {"planner.tolerance": pytest.approx([0.003, 0.006])}
    (note,) = policy_warnings(policy, scenario().limits())
    assert [key for key in RETIRED if key in note] == ["guards.min_gain", "guards.persist_steps"]
    assert given["guards"]["persist_steps"] == 8


def test_a_retired_key_can_still_be_overridden():
    assert "guards.min_gain" in Policy().changed({"guards.min_gain": 0.1}).retired_note


def test_no_retired_key_is_in_the_schema():
    assert not set(RETIRED) & set(values(Policy().model_dump()))


def test_a_policy_that_asked_for_calm_keeps_it():
    def cost(**guards):
        return Policy.model_validate({"guards": guards}).guards.change_cost_steps / Policy().guards.change_cost_steps

    assert cost(cooldown_steps=40, persist_steps=6) == pytest.approx(10)
    assert cost(cooldown_steps=1) == cost(min_gain=0.01) == cost(min_gain=1, change_cost_steps=0.05) == 1
