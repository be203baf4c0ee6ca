"""What a whole run gained over its starting settings, where the answer is known."""

import json

import pytest

from controller.knobs import KNOBS
from tests.scenarios import PINNED, scenario
from tests.trimtab.report.folders import SUMMARY, change, reported, steps, write_run
from trimtab.cli import results
from trimtab.config.policy_file import load_policy
from trimtab.config.shipped import shipped_folder
from trimtab.records.run_folder import RunFolder
from trimtab.report.effects import effects_of
from trimtab.report.overall import overall_of
from trimtab.report.run import load_run
from trimtab.simulation.simulate import simulate

FASTER = [9.0] + [1.0] * 9 + [0.5] * 30
"""The first step has the warm-up, and the change comes after step 10."""


@pytest.fixture
def overall(tmp_path):
    def of(records, decisions=None, **files):
        decisions = decisions or [change(10, concurrency=64)]
        run = load_run(write_run(tmp_path / "run", steps=records, decisions=decisions, **files), "run")
        return overall_of(run, effects_of(run))

    return of


def test_the_gain_is_the_time_saved_on_the_whole_run(overall):
    found = overall(steps(FASTER))
    assert (found.verdict, found.why_not) == ("helped", None)
    assert found.measured.gain == pytest.approx((9 + 39) / sum(FASTER) - 1)


def test_a_role_move_pays_for_its_pause_and_an_evaluation_does_not(overall):
    seconds = [{11: 4.0, 30: 20.0}.get(step, each) for step, each in enumerate(FASTER, 1)]
    fields = {"moved": lambda step: step in (11, 30), "move_s": lambda step: 3.5 if step == 11 else None}
    found = overall(steps(seconds, **fields), [change(10, trainers=2)])
    assert found.measured.gain == pytest.approx((9 + 38 + 20) / sum(seconds) - 1)


def test_a_change_of_the_batch_gets_a_pace_and_no_verdict(overall):
    found = overall(steps(FASTER), [change(10, batch_groups=32)])
    assert (found.pace.verdict, found.verdict, found.measured) == ("helped", "unmeasured", None)
    assert "the batch changed" in found.why_not


def test_a_machine_that_changes_its_speed_later_is_not_the_controllers_doing(overall):
    found = overall(steps([1.0] * 40 + [0.3] * 200))
    assert (found.pace.gain > 1, found.verdict) == (True, "unclear")
    assert found.why_not == "no change showed such an effect when it was made"


@pytest.mark.parametrize(
    ("fields", "files", "why"),
    [
        ({}, {"decisions": [change(2, concurrency=64)]}, "only 2 steps"),
        ({}, {"decisions": [change(38, concurrency=64)]}, "too few steps"),
        ({"samplers": lambda step: 3 + (step > 35)}, {}, "slots changed"),
        ({"updated": lambda step: step < 15}, {}, "nothing to teach"),
        ({}, {"resumes": [{"step": 35, "changed": {"rollout.max_tokens": [64, 32]}}]}, "a resume changed the job"),
        ({"response_tokens_mean": lambda step: 100 if step <= 10 else 40}, {}, "length changed by -60%"),
    ],
)
def test_it_says_why_it_cannot_tell(overall, fields, files, why):
    found = overall(steps(FASTER, **fields), **files)
    assert found.verdict in ("unclear", "unmeasured")
    assert why in found.why_not


def test_the_page_the_json_and_the_closing_lines_give_one_answer(tmp_path):
    forecasts = {
        "before": {"step_s": 1.0, "lag": 2, "progress": 0.5},
        "after": {"step_s": 0.6, "lag": 3, "progress": 0.5},
    }
    move = change(10, trainers=2) | {"inputs": {"predicted": forecasts}}
    folder = write_run(tmp_path / "run", steps=steps(FASTER), decisions=[move])
    run, _, page = reported(tmp_path, folder)
    answer = run["findings"]["Did it help?"]
    assert answer.startswith(f"Yes. The whole run did its work {1 + run['overall']['measured']['gain']:.2f} times")
    assert "The role move from 1 trainer to 2 at step 10 made the pace 2.00 times" in answer
    assert (run["effects"][0]["predicted"], "step 1 → 0.6 s" in page.text) == ([forecasts], True)
    ended = SUMMARY | {"groups": {}, "updates": 40, "warnings": [], "run_folder": str(folder)}
    assert answer in page.text
    assert answer in " ".join(results.summary(ended).split())


def test_a_static_run_claims_nothing(simulated, tmp_path):
    run = reported(tmp_path, simulated["static"])[0]
    assert run["overall"] == {"verdict": "unmeasured", "measured": None, "pace": None, "why_not": "no setting changed"}
    assert run["findings"]["Did it help?"] == "No setting changed, so there is no gain to claim."


def test_the_interval_covers_what_the_same_seed_takes_under_static(tmp_path):
    poor = scenario(target_progress=30, start={"trainers": 15})
    static = load_policy("static")
    moving = static.model_validate(PINNED | {"script": [{"step": 12, "trainers": 8}]})
    folder = RunFolder(tmp_path / "run", poor, moving)
    summary = folder.close(simulate(poor, moving, 100, [folder]))
    run = load_run(folder.path, "run")
    found = overall_of(run, effects_of(run))
    truth = simulate(poor, static, 100)["hours"] / summary["hours"] - 1
    assert found.verdict == "helped"
    assert found.measured.low < truth < found.measured.high
    assert json.loads((folder.path / "summary.json").read_text())["reward_gain_sum"] is None


def test_the_demo_may_change_only_the_split():
    policy = load_policy(str(shipped_folder("examples") / "quickstart" / "demo-policy.toml"))
    assert [knob for knob in KNOBS if policy.mode(knob) == "auto"] == ["trainers"]
    assert (policy.start.trainers, policy.learning_rate.follow_batch) == (3, False)
