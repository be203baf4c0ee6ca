"""The figures that a report opens with, on runs where they are known."""

import json
import tracemalloc

import pytest

from tests.trimtab.report.folders import SUMMARY, change, reported, steps, write_run
from trimtab.live.checkpoints.changes import Change
from trimtab.records.comparable_scores import first_reward
from trimtab.report.run import load_runs

JOB = """
model.name = "{0}/model"
data.path = "{0}/train.jsonl"
reward.function = "{0}/rewards.py:{1}"
[train]
{2}
"""


def halves(before, after):
    return lambda step: before if step <= 20 else after


def scored(step, reward, **fields):
    return {"step": step, "time_s": step, "reward_mean": reward, "prompts": 200, **fields}


def test_the_reward_begins_at_that_of_the_first_weights_and_ends_at_the_summarys(tmp_path):
    records = steps([1.0] * 400, reward_mean=lambda step: min(1.0, 0.05 * step), staleness_mean=0)
    folder = write_run(tmp_path / "run", SUMMARY | {"reward_first": 0.32, "reward_last": 0.987}, steps=records)
    run, _, page = reported(tmp_path, folder)
    assert first_reward(folder) == pytest.approx(0.05)
    assert "Reward went from 0.050 to 0.987." in run["findings"]["Outcome"]
    assert page.text.count("0.987") == 2


def test_the_runs_own_warnings_are_shown_once_each_with_or_without_a_summary(tmp_path):
    decisions = [change(5) | {"warning": "scoring limits the run"}]
    warnings = ["Scoring limits the run.", *(f"Warning {number}." for number in range(6))]
    records = steps([1.0] * 40, updated=lambda step: step < 31)
    folder = write_run(tmp_path / "run", SUMMARY | {"warnings": warnings}, steps=records, decisions=decisions)
    run, _, page = reported(tmp_path, folder)
    assert run["warnings"] == warnings
    assert all(text in run["findings"]["Warnings"] for text in (*warnings[:5], "10 of the 40 steps trained nothing"))
    assert warnings[-1] in page.text
    (folder / "summary.json").unlink()
    assert reported(tmp_path, folder)[0]["warnings"] == warnings[:1]


def test_the_goodput_chart_credits_no_step_that_trained_nothing(tmp_path):
    records = steps([1.0] * 40, updated=halves(True, False), measured_goodput=halves(1.0, 5.0))
    page = reported(tmp_path, write_run(tmp_path / "run", steps=records))[2]
    assert page.trace("Goodput", "measured")["y"] == [1] * 20 + [0] * 20


def test_a_resume_with_another_rate_and_recipe_is_named_and_gives_the_final_rate(tmp_path):
    changed = {"train.learning_rate": [1e-6, 1e-5], "algorithm.preset": ["trimtab", "dapo"]}
    rate_change = change(5) | {"rate_change": {"before": 1e-6, "after": 2e-6, "message": "the batch grew"}}
    records = steps([1.0] * 40, learning_rate=lambda step: 1e-6 if step <= 5 else 2e-6 if step <= 20 else 2e-5)
    resumes = [{"step": 20, "changed": changed, "comparable": True}]
    folder = write_run(tmp_path / "run", steps=records, decisions=[rate_change], resumes=resumes)
    findings = reported(tmp_path, folder)[0]["findings"]
    assert findings["Resumes"] == (
        "At step 20, a resume changed train.learning_rate from 1e-06 to 1e-05 "
        "and algorithm.preset from trimtab to dapo."
    )
    assert "1e-06 at the first step, and 2e-05 at the last" in findings["Outcome"]
    assert "2e-06" not in " ".join(findings.values())


@pytest.mark.parametrize(
    ("only_held_out", "training"),
    [(False, "Since the resume at step 20, reward was 5.000."), (True, "Reward went from 0.100 to 5.000.")],
)
def test_no_score_is_compared_across_a_change_of_its_meaning(tmp_path, only_held_out, training):
    resume = {"step": 20, "changed": {"reward": ["a", "b"]}, "comparable": False, "evals": 2}
    folder = write_run(
        tmp_path / "run",
        steps=steps([1.0] * 40, reward_mean=halves(0.1, 5.0)),
        evals=[scored(0, 0.1), scored(20, 0.2), scored(20, 4.0), scored(40, 4.5)],
        resumes=[resume | {"training_comparable": only_held_out}],
    )
    run, result, page = reported(tmp_path, folder, write_run(tmp_path / "other"))
    assert training in run["findings"]["Outcome"]
    assert "reward went from 4.000 to 4.500 between steps 20 and 40." in run["findings"]["Outcome"]
    assert len(result["comparisons"]) == only_held_out
    assert (set(page.trace("Reward", "run")["y"]) == {None, 0.1, 5.0}) != only_held_out


def test_other_training_data_leaves_the_held_out_scores_comparable(tmp_path):
    resumes = [Change({"data": ("a", "b")}).record(step=20, evals=1)]
    folder = write_run(tmp_path / "run", evals=[scored(0, 0.1), scored(40, 0.9)], resumes=resumes)
    findings = reported(tmp_path, folder)[0]["findings"]
    assert "Since the resume at step 20" in findings["Outcome"] and "from 0.100 to 0.900" in findings["Outcome"]
    assert "a resume changed the data. Training rewards from before it" in findings["Resumes"]


@pytest.mark.parametrize(
    ("reward", "train", "said", "outcome", "verdict"),
    [
        ("score", "steps = 40", "train.steps from unset to 40.", "Reward went from", "helped"),
        ("score", "learning_rate = 1e-5", "learning_rate from 1e-06 to 1e-05.", "Reward went from", "unmeasured"),
        ("other", "", "Rewards from before it are not compared", "Reward ended at", "unmeasured"),
    ],
)
def test_a_folder_with_only_its_earlier_jobs_shows_what_they_changed(tmp_path, reward, train, said, outcome, verdict):
    files = {"steps": steps([1.0] * 20 + [0.5] * 20), "evals": [scored(0, 0.1), scored(40, 0.9)]}
    folder = write_run(tmp_path / "run", decisions=[change(20, concurrency=64)], **files)
    (folder / "job.1.toml").write_text(JOB.format("/before/the/move", "score", ""))
    (folder / "job.toml").write_text(JOB.format("/after", reward, train))
    run = reported(tmp_path, folder)[0]
    assert said in run["findings"]["Resumes"] and "model.name" not in run["findings"]["Resumes"]
    assert outcome in run["findings"]["Outcome"]
    assert ("from 0.100 to 0.900" in run["findings"]["Outcome"]) == (reward == "score")
    assert run["effects"][0]["verdict"] == verdict


def test_a_held_out_score_says_what_it_left_out_and_a_partial_one_is_not_compared(tmp_path):
    partial = scored(40, 1.0, prompts=15, too_long=100, failed=85, partial=True)
    evals = [scored(0, 0.1), scored(20, 0.5, prompts=198, failed=2), partial]
    run, _, page = reported(tmp_path, write_run(tmp_path / "run", evals=evals))
    outcome = run["findings"]["Outcome"]
    assert "went from 0.100 to 0.500 between steps 0 and 20. At step 20: 198 of 200 prompts" in outcome
    assert "step 40 was 1.000 (15 of 200 prompts: 100 too long, 85 failed; partial)" in outcome
    assert page.trace("Reward", "held out, partial")["y"] == [1.0]


@pytest.mark.parametrize(
    ("summary", "said"),
    [
        ({"status": "failed", "model_step": 18}, "model/ holds the weights of step 18, from before the collapse."),
        ({"status": "finished", "model_step": 40}, "model/ holds the collapsed weights of step 40."),
    ],
)
def test_after_a_collapse_it_says_which_weights_were_saved(tmp_path, summary, said):
    records = steps([1.0] * 40, collapsed=halves(False, True))
    folder = write_run(tmp_path / "run", SUMMARY | summary | {"collapsed": True}, steps=records)
    assert said in reported(tmp_path, folder)[0]["findings"]["Outcome"]


def test_a_step_and_its_decision_and_samples_take_under_two_kilobytes(simulated, tmp_path):
    step, decision = (
        json.loads((simulated["static"] / f"{name}.jsonl").read_text().splitlines()[-1])
        for name in ("steps", "decisions")
    )
    numbers = range(1, 1001)
    folder = write_run(
        tmp_path / "run",
        steps=[step | {"step": number, "response_tokens": []} for number in numbers],
        decisions=[decision | {"step": number} for number in numbers],
        samples=[{"step": number, "prompt": "p" * 5000, "response": "r" * 5000} for number in numbers],
    )
    tracemalloc.start()
    (run,) = load_runs([folder])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2000 * len(run.steps) == 2e6


def test_the_summed_gain_is_drawn_with_its_band_beside_the_rewards(tmp_path):
    records = steps(
        [1.0] * 40,
        staleness_mean=0,
        reward_gain_sum=lambda step: None if step < 3 else (step - 2) / 100,
        reward_gain_sum_error=lambda step: None if step < 3 else 0.05,
        reward_gain_steps=lambda step: max(0, step - 2),
        kl_from_start=lambda step: None if step % 20 else step / 100,
    )
    folder = write_run(tmp_path / "run", steps=records, evals=[scored(0, 0.1), scored(40, 0.5)])
    run, _, page = reported(tmp_path, folder)
    assert "sums to +0.380 (+0.282 to +0.478) over 38 of 40 steps." in run["findings"]["Outcome"]
    assert run["reward_gain"] == {"sum": 0.38, "error": 0.05, "steps": 38, "bridged": None}
    assert page.trace("Measured gain", "summed gain")["y"][:3] == [None, None, 0.01]
    assert [page.trace("Measured gain", name)["y"][-1] for name in ("low", "high", "held out")] == [0.282, 0.478, 0.4]
    assert page.trace("Measured gain", "training")["y"][-1] == pytest.approx(0.375)
    assert page.trace("Distance from the start", "KL")["y"] == [0, 0.2, 0.4]


def test_each_alarm_is_given_once_with_its_cause_and_a_redone_step_forgets_its_own(tmp_path):
    records = steps(
        [1.0] * 40,
        alarm=lambda step: "warning" if 10 <= step < 15 else None,
        alarm_cause=lambda step: "the entropy rose" if 10 <= step < 15 else None,
        plateau=lambda step: "solved" if step >= 35 else None,
    )
    lost = steps([1.0] * 25, alarm="collapse")[20:]
    folder = write_run(tmp_path / "run", steps=[*records[:20], *lost, *records[20:]])
    run = reported(tmp_path, folder)[0]
    assert run["findings"]["Watchdog"] == (
        "Warning from step 10 to step 14: the entropy rose. Solved from step 35 to the last step."
    )
    assert (len(run["alarms"]), run["reward_gain"]) == (2, None)


def test_a_distance_that_was_measured_before_the_end_names_its_step(tmp_path):
    records = steps([1.0] * 40, kl_from_start=lambda step: 0.3 if step == 32 else None)
    run = reported(tmp_path, write_run(tmp_path / "run", steps=records))[0]
    assert "By step 32, the model had moved 0.3 nats" in run["findings"]["Outcome"]


def test_an_absurd_gain_counts_as_a_damaged_line(tmp_path):
    records = steps([1.0] * 40, reward_gain=lambda step: 1e308 if step == 15 else 0.01, reward_gain_error=0.001)
    run = reported(tmp_path, write_run(tmp_path / "run", steps=records, decisions=[change(10, batch_groups=32)]))[0]
    assert "reward_gain" in run["findings"]["Warnings"]
