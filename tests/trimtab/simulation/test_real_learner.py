"""The small policy that really learns, alone and under the controller."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from controller.model.goodput import squared_distance
from controller.policy import Policy
from tests.scenarios import PINNED, Run, scenario
from tests.trimtab.commands import ROOT, trimtab
from trimtab.config.policy_file import load_policy
from trimtab.scheduling import control_loop
from trimtab.simulation.learning.network import Adam
from trimtab.simulation.learning.student import Student
from trimtab.simulation.learning.tasks import DIFFICULTIES, task_named
from trimtab.simulation.scenario import load_scenario

AUTOPILOT = load_policy("autopilot").model_dump()


def learning(rate, task="sparse", target=0.6, hours=1.0, **keys):
    learner = {"task": task, "learning_rate": rate, "target_reward": target, "max_hours": hours}
    return scenario(first={"response_tokens": 300}, gpus=8, learner=learner, **keys)


def test_the_gradient_and_adam_are_torchs():
    task, rng = task_named("dense"), np.random.default_rng(0)
    ours, theirs = Adam(task.pretrained), torch.tensor(task.pretrained, requires_grad=True)
    optimizer, features = torch.optim.Adam([theirs], lr=0.01), torch.tensor(task.network.forward(ours.weights)[1][0])
    for _ in range(3):
        forward = task.network.forward(ours.weights)
        coefficients = rng.standard_normal(forward[0].shape, np.float32)
        first, second, head = task.network._layers(theirs)
        logprobs = (((features @ first).relu() @ second).relu() @ head).log_softmax(dim=1)
        optimizer.zero_grad()
        (-logprobs * torch.tensor(coefficients)).sum().backward()
        gradient = task.network.gradient(ours.weights, forward, coefficients)
        assert gradient == pytest.approx(theirs.grad.numpy(), abs=1e-3 * float(np.abs(gradient).max()))
        ours.step(theirs.grad.numpy(), 0.01)
        optimizer.step()
        assert ours.weights == pytest.approx(theirs.detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("name", DIFFICULTIES)
def test_sampled_rewards_agree_with_the_exact_held_out_reward(name):
    student = Student(task := task_named(name), 0, 0)
    lesson = student.step(np.zeros((2048, 8, task.difficulty.tokens), int), 0.0)
    assert lesson.rewards.mean() == pytest.approx(student.held_out_reward, abs=0.025)
    assert lesson.result.token_weights[0].kl == pytest.approx(0, abs=1e-9)
    assert load_scenario(ROOT / f"examples/learners/{name}.toml").learner.task == name


def test_drift_grows_with_lag_as_the_controller_expects():
    student, lags = Student(task_named("noisy"), 0, 8), np.resize([1, 2, 4, 8], (64, 8, 4))
    steps = [student.step(np.minimum(lags, step), 0.001).result.token_weights for step in range(60)][30:]
    kl = {lag: np.mean([step[lag].kl for step in steps]) for lag in (1, 2, 4, 8)}
    assert [kl[lag] / kl[1] for lag in kl] == pytest.approx([squared_distance(float(lag)) for lag in kl], rel=0.3)


def test_a_run_ends_at_the_held_out_target_and_records_the_signals():
    run = Run(learning(0.004))
    assert run.summary["reached_target"]
    assert run.steps[-2]["held_out_reward"] < 0.6 <= run.steps[-1]["held_out_reward"]
    assert run.steps[-1]["entropy"] < run.steps[0]["entropy"] / 2
    assert run.steps[0]["kl"] == pytest.approx(0, abs=1e-9)
    updates = [step for step in run.steps[len(run.steps) // 5 :] if step["updated"]]
    assert all(
        sum(step[key] for step in updates) > 0 for key in ("kl", "skipped_groups", "truncated_share", "masked_share")
    )
    assert run.steps[-1]["reward_trend"] > 2 * run.steps[-1]["reward_trend_error"]
    assert Run(learning(0.004)).hours == run.hours


def test_a_run_that_learns_nothing_ends_at_its_time_limit():
    run = Run(learning(1e-9, hours=0.05))
    assert (run.summary["reached_target"], run.hours) == (False, pytest.approx(0.05))


def test_autopilot_finds_a_rate_that_learns_from_far_below_and_far_above():
    low, high = (Run(learning(rate), **AUTOPILOT) for rate in (0.0004, 0.1))
    assert low.summary["reached_target"] and high.summary["reached_target"]
    assert 0.5 < low.steps[-1]["learning_rate"] / high.steps[-1]["learning_rate"] < 2
    assert not Run(learning(0.0004, hours=2 * low.hours)).summary["reached_target"]
    assert not Run(learning(0.1, hours=2 * high.hours)).summary["reached_target"]
    changes = [each for each in low.decisions if each["rate_change"]]
    assert all("at the old rate" in each["rate_change"]["message"] for each in changes)
    assert all(later <= 10.01 * earlier for earlier, later in pairwise(step["learning_rate"] for step in low.steps))


def test_measured_drift_holds_the_lag_down_under_a_generous_ceiling():
    def lag(bias_per_kl):
        workload = learning(0.01, "noisy", 0.75, staleness_ceiling=32, start={"batch_groups": 8})
        return Run(workload, batch_groups={"mode": "pinned"}, planner={"bias_per_kl": bias_per_kl}).mean("kl")

    assert lag(300.0) < 0.7 * lag(0.0)


def test_a_collapse_is_a_warning_and_the_rate_isnt_raised():
    run = Run(learning(0.15, "long", hours=0.2))
    (warned, *_) = warnings = [each for each in run.decisions if each["warning"]]
    assert any("training has collapsed" in each["warning"] for each in warnings[:2])
    assert run.steps[-1]["collapsed"] and run.summary["rollbacks"] == 0
    assert (
        max(step["learning_rate"] for step in run.steps[warned["step"] :])
        <= run.steps[warned["step"] - 1]["learning_rate"]
    )


def test_a_collapse_is_undone_with_a_lower_rate_and_the_ledger_balances():
    run = Run(learning(0.15, "long", target=0.2), **PINNED, collapse={"max_rollbacks": 3})
    assert run.summary["reached_target"]
    assert run.steps[-1]["learning_rate"] == pytest.approx(0.15 / 3 ** run.summary["rollbacks"])
    assert len([each for each in run.decisions if each["reason"] == "roll_back"]) == run.summary["rollbacks"] > 0
    issued, *fates = run.summary["groups"].values()
    assert issued == sum(fates)


def test_compare_and_report_take_a_real_learner(tmp_path):
    keys = [ROOT / "examples/learners/long.toml", "--set=learner.target_reward=0.3", "--set=max_tokens=256"]
    hours = trimtab("compare", *keys, "--json", env={"XDG_CACHE_HOME": str(tmp_path)}).json["hours"]
    assert hours["best_swept"] < hours["best_static"] < hours["even_split"]
    said = trimtab("simulate", *keys, "--policy=autopilot", f"--out={tmp_path}/run").stderr
    assert "learning_rate 0.00012 -> " in said
    assert trimtab("report", tmp_path / "run", f"--out={tmp_path}/page.html").status == 0
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("learning_rate 0.00012 →", "Entropy", "Drift", "the budget is"))


def with_readings(monkeypatch, change):
    decide = control_loop.decide
    monkeypatch.setattr(
        control_loop,
        "decide",
        lambda policy, seen, state, _: decide(policy, replace(seen, trainer=change(seen)), state),
    )


def test_autopilot_keeps_its_low_rate_while_no_group_teaches(monkeypatch):
    untaught = {"kl_by_lag": {}, "taught_groups": 0}
    with_readings(monkeypatch, lambda seen: replace(seen.trainer, **untaught) if seen.step < 12 else seen.trainer)
    rates = [step["learning_rate"] for step in Run(learning(0.004, hours=0.1), **AUTOPILOT).steps]
    assert max(rates[:12]) == rates[0] < rates[-1] / 10


def test_a_mismatch_between_the_engines_is_not_taken_for_drift(monkeypatch):
    def mismatched(seen):
        return replace(seen.trainer, kl_by_lag={k: (n, kl + 0.05) for k, (n, kl) in seen.trainer.kl_by_lag.items()})

    with_readings(monkeypatch, mismatched)
    assert Run(learning(0.0004), **AUTOPILOT).summary["reached_target"]


def test_a_policy_edited_from_autopilot_to_static_goes_back_to_the_jobs_rate(monkeypatch):
    decide, static = control_loop.decide, Policy.model_validate(PINNED)
    monkeypatch.setattr(control_loop, "decide", lambda _, seen, state, __: decide(static, seen, state))
    run = Run(learning(0.004, hours=0.02), **AUTOPILOT)
    assert [step["learning_rate"] for step in run.steps[:2]] == pytest.approx([0.03 * 0.004, 0.004])
