"""Programs that follow a release's docs run unchanged, and go on from the state that they stored."""

import json
import math
import subprocess
import sys

import pytest

from tests.release.frozen import COMMANDS, lost
from tests.trimtab.commands import records
from trimtab.control import Controller
from trimtab.records.controller_state import migrated

STORED_STEPS = 24


@pytest.fixture(scope="module")
def copy(copy_of):
    return copy_of("d3a4807")


def test_the_example_that_calls_decide_runs_unchanged(copy_of):
    ran = subprocess.run([sys.executable, "own_loop.py"], cwd=copy_of("0f06efd").path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    lines = ran.stdout.splitlines()
    changed_at = [int(line.removeprefix("step ").partition(":")[0]) for line in lines]
    assert any(step >= 30 for step in changed_at), "the controller should react when responses grow sixfold"


def test_the_example_with_a_controller_runs_unchanged(copy, capsys):
    copy.train("own_loop.py", "default")
    shown = capsys.readouterr()
    assert "The reward reached 0.8" in shown.out
    assert "batch_groups 32768 -> " in shown.err


@pytest.mark.parametrize("policy", ["default", "autopilot"])
def test_a_controller_takes_its_stored_state_whole(copy, policy):
    text = (copy.frozen / f"loop-{policy}.json").read_text()
    assert "Infinity" in text
    stored = json.loads(text)["controller"]
    controller = Controller(policy, knobs={"batch_groups": 16, "max_staleness": 2}, group_size=4, quiet=True)
    controller.load_state_dict(stored)
    assert controller.knobs._asdict() == stored["knobs"]
    assert controller.learning_rate_scale == stored["controller"]["learning_rate_scale"] != 1
    before, now = migrated(stored, "the stored state"), json.loads(json.dumps(controller.state_dict()))
    changed = lost(before | {"records": {}}, now)  # the records are those of a run folder
    assert set(changed.values()) <= {math.inf}, "only Infinity, which isn't JSON, may be stored in another form"


@pytest.mark.parametrize("policy", ["default", "autopilot"])
def test_a_loop_goes_on_from_its_state_in_its_run_folder(copy, policy):
    copy.train("programs/steered_loop.py", policy, STORED_STEPS + 8)
    old, new = (folder / f"loop-{policy}" for folder in (copy.frozen, copy.path))
    assert (new / "steps.jsonl").read_bytes().startswith((old / "steps.jsonl").read_bytes())
    steps = records(new / "steps.jsonl")
    assert [step["step"] for step in steps] == list(range(1, STORED_STEPS + 9))
    stored = json.loads((copy.frozen / f"loop-{policy}.json").read_text())["controller"]
    first = steps[STORED_STEPS]
    assert first["batch_groups"] == stored["knobs"]["batch_groups"] != 16
    assert first["learning_rate"] == pytest.approx(1e-5 * stored["controller"]["learning_rate_scale"])
    assert first["predicted_goodput"] > 0, "a new controller has no fitted costs after one step"


def test_a_trl_script_resumes_with_the_state_of_its_callback(copy):
    pytest.importorskip("trl")
    copy.train("programs/trl_script.py", 12)
    old, new = (records(folder / "trl-run/steps.jsonl") for folder in (copy.frozen, copy.path))
    assert new[: len(old)] == old
    assert [step["step"] for step in new] == list(range(1, len(new) + 1))
    assert new[len(old)]["learning_rate"] > old[0]["learning_rate"], "a new controller would start low again"


def test_a_reward_in_each_convention_gives_its_score(copy):
    assert copy.answer(COMMANDS["score"])["scores"] == [sum([1, 2, 4, 8, 16]), 0]


def test_an_environment_of_trls_kind_gives_its_reward_and_is_seen_by_the_other(copy):
    assert copy.answer("score programs/boxes.toml programs/responses.jsonl")["scores"] == [1.25, 0.25]


def test_a_rule_of_your_own_sets_the_batch(copy):
    copy.answer("simulate scenario.toml --policy=programs/logic.toml --out=logic-run")
    decisions = records(copy.path / "logic-run/decisions.jsonl")
    assert any("half of the noise scale" in each["message"] for each in decisions)
    assert "logic_failed" not in {each["reason"] for each in decisions}
