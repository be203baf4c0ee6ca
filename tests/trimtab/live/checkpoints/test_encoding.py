"""What a checkpoint stores beside the tensors."""

import json

import pytest

from tests.scenarios import Run, scenario
from tests.trimtab.commands import ROOT
from trimtab.errors import InputError
from trimtab.live.checkpoints.encoding import decode, encode
from trimtab.live.checkpoints.progress import Progress
from trimtab.live.prompts.history import PromptHistory
from trimtab.records import controller_state
from trimtab.scheduling import control_loop

RELEASED = sorted((ROOT / "tests/release").glob("**/checkpoints/*/run.json"))


@pytest.fixture
def stored():
    return json.loads(RELEASED[0].read_text())["progress"]


def test_a_controller_that_is_stored_after_every_step_decides_the_same(monkeypatch):
    workload = scenario(start={"trainers": 14}, target_progress=25, controller_has_profile=True)
    unstored, decide = Run(workload), control_loop.decide

    def through_json(policy, seen, state, _):
        text = json.dumps(encode(Progress({}, seen.knobs, seen.limits.slots, state)))
        return decide(policy, seen, decode(json.loads(text), "a test").controller)

    monkeypatch.setattr(control_loop, "decide", through_json)
    assert Run(workload).decisions == unstored.decisions
    assert unstored.moves


def without_new_fields(now, then):
    if isinstance(then, list):
        return [without_new_fields(*pair) for pair in zip(now, then, strict=True)]
    return {key: without_new_fields(now[key], then[key]) for key in then} if isinstance(then, dict) else now


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.parents[2].name)
def test_every_value_that_a_release_stored_is_read(file):
    stored = json.loads(file.read_text())["progress"]
    assert stored["controller"]["signals"]["learning"]["signal"]["samples"] > 0
    again = json.loads(json.dumps(encode(decode(stored, file)), allow_nan=False))
    stored = json.loads(json.dumps(stored), parse_constant=lambda name: str(float(name)))  # infinity is stored as text
    assert stored["controller"].get("version", 1) == 1
    assert again["controller"].pop("version") == len(controller_state.MIGRATIONS) + 1
    stored = controller_state.migrated(stored, file)
    streaks = stored["position"].pop("history", [])
    assert without_new_fields(again, stored) == stored
    assert [record[0] for record in again["position"]["records"]] == [row for row, _, _ in streaks]


def test_a_released_streak_of_equal_groups_gives_the_chance_that_those_groups_would_give_today(stored):
    stored["position"]["history"] = [[7, 3, 1]]
    today = PromptHistory(0)
    for _ in range(3):
        today.add(7, True, 0.0)
    [record] = PromptHistory(0, decode(stored, "run.json").position.records).records
    assert (record.row, record.chance) == (7, pytest.approx(today.records[0].chance))


@pytest.mark.parametrize("path", [(), ("signals",), ("signals", "learning", "signal")])
def test_a_stored_field_that_no_class_knows_is_refused_by_name(stored, path):
    part = stored["controller"]
    for name in path:
        part = part[name]
    part["old_name"] = 1
    with pytest.raises(InputError, match="old_name"):
        decode(stored, "run.json")


def test_a_missing_field_counts_as_damage(stored):
    del stored["knobs"]
    with pytest.raises(ValueError, match="knobs"):
        decode(stored, "run.json")


def test_a_migration_applies_to_an_older_state_and_only_once(stored, monkeypatch):
    stored["controller"]["half_the_lag"] = 3

    def migrate(state):
        state["planned_at"] = 2 * state.pop("half_the_lag")
        return state

    monkeypatch.setattr(controller_state, "MIGRATIONS", [*controller_state.MIGRATIONS, migrate])
    migrated = decode(stored, "run.json")
    assert migrated.controller.planned_at == 6
    assert decode(encode(migrated), "run.json").controller.planned_at == 6


def test_a_state_from_a_later_release_asks_for_an_upgrade(stored):
    stored["controller"]["version"] = len(controller_state.MIGRATIONS) + 2
    with pytest.raises(InputError, match="upgrade Trimtab"):
        decode(stored, "run.json")
