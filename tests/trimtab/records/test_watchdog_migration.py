"""A run that a release stored keeps its baseline and its good step."""

import json

import pytest

from tests.controller.watching import seen
from tests.trimtab.commands import ROOT
from trimtab.live.checkpoints.encoding import decode

RELEASED = sorted((ROOT / "tests/release").glob("**/checkpoints/*/run.json"))
WITH_HEALTH = [file for file in RELEASED if "d3a4807" in file.parts]


def stored_in(file):
    progress = json.loads(file.read_text())["progress"]
    return progress, progress["controller"]["signals"].get("health")


def after(health, step, rewards, steps):
    for each in range(step + 1, step + 1 + steps):
        health = health.observe(seen(each, rewards))
    return health


@pytest.mark.parametrize("file", WITH_HEALTH, ids=lambda file: f"{file.parents[2].name}-{file.parent.name}")
def test_a_fall_from_the_stored_baseline_is_a_collapse_that_goes_back_to_the_stored_step(file):
    progress, old = stored_in(file)
    health = decode(progress, file).health
    assert (health.reward.first.mean, health.reward.best) == pytest.approx((old["first_reward"], old["best_reward"]))
    assert (health.vitals.entropy.first, health.entropy.mean) == (old["first_entropy"], old["entropy"]["mean"])
    level = old["level"]["mean"]
    assert not after(health, progress["step"], [level - 0.1, level + 0.1] * 16, 10).alarm
    fallen = after(health, progress["step"], [level - 0.6, level - 0.4] * 16, 6)
    assert "the reward fell" in fallen.collapse and fallen.healthy_step == old["healthy_step"]


def test_a_stored_collapse_lasts_and_the_lowest_entropy_and_the_schedule_are_kept():
    progress, old = stored_in(WITH_HEALTH[0])
    old["collapse"] = "it fell"
    progress["controller"]["signals"]["strain"] = {"lowest_entropy": 0.5, "schedule_scales": [0.2, 0.1]}
    signals = decode(progress, "run.json").controller.signals
    assert after(signals.health, progress["step"], [0.0, 0.1] * 16, 1).collapse == "it fell"
    assert (signals.health.lowest_entropy, signals.drift.warming_up) == (0.5, True)


def test_a_run_of_the_first_release_starts_from_good_weights():
    progress, old = stored_in(RELEASED[0])
    health = after(decode(progress, "run.json").health, progress["step"], [0.4, 0.6], 1)
    assert (old, health.healthy_step, health.alarm) == (None, progress["step"], None)
