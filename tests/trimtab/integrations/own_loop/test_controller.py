"""The public `Controller`, around a loop whose timings and noise are known, so that its best settings are too."""

import json
import math
import random
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
import torch

from tests.trimtab.commands import free_port, records, trimtab
from trimtab.control import Controller, Policy, load_policy
from trimtab.errors import InputError

FIXED_S, GROUP_S, NOISE_GROUPS = 4.0, 0.25, 100
BEST_BATCH = math.sqrt(NOISE_GROUPS * FIXED_S / GROUP_S)


def signals(controller, step=0):
    jitter = random.Random(step).uniform
    step_s = (FIXED_S + GROUP_S * controller.knobs.batch_groups) * jitter(0.97, 1.03)
    return {"step_s": step_s, "noise_signal": jitter(0.8, 1.2), "noise_variance": NOISE_GROUPS, "rewards": step / 100}


def drive(controller, steps, first=0):
    return [controller.step(**signals(controller, step)) for step in range(first, first + steps)]


def speed(batch):
    return batch / (batch + NOISE_GROUPS) / (FIXED_S + GROUP_S * batch)


def test_it_needs_neither_torch_nor_ray():
    code = """
import json, sys
from trimtab.control import Controller
controller = Controller("default", knobs={"batch_groups": 16}, group_size=8)
decision = controller.step(step_s=4.2, train_s=3.0, noise_signal=1.0, noise_variance=40.0)
controller.load_state_dict(json.loads(json.dumps(controller.state_dict())))
print(decision.after.batch_groups, decision.learning_rate_scale, bool(decision.message), {"torch", "ray"} & set(sys.modules))
"""  # noqa: E501
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "16 1.0 True set()\n"


@pytest.mark.parametrize("start", [2, 40, 2048])
def test_the_batch_settles_near_the_best_and_the_rate_follows(start):
    controller = Controller(knobs={"batch_groups": start}, batch_multiple=2, quiet=True)
    batches = [each.after.batch_groups for each in drive(controller, 80)]
    assert min(map(speed, batches[40:])) > 0.93 * speed(BEST_BATCH)
    assert not any(batch % 2 for batch in batches)
    assert np.sign(round(controller.learning_rate_scale - 1, 0 if start == 40 else 1)) == np.sign(40 - start)


def test_a_loop_that_knows_its_fixed_time_needs_no_second_batch_size_to_find_it():
    controller = Controller(knobs={"batch_groups": 100}, quiet=True)
    for step in range(8):
        controller.step(**signals(controller, step) | {"step_s": 0.1 + controller.knobs.batch_groups, "fixed_s": 0.1})
    assert controller.knobs.batch_groups <= 20


def test_a_policys_own_rate_holds_from_the_first_step_and_needs_the_loops():
    policy = Policy.model_validate({"learning_rate": {"value": 3e-6}})
    controller = Controller(policy, knobs={"batch_groups": 8}, learning_rate=1e-6, quiet=True)
    scales = [controller.learning_rate_scale, *(controller.step(step_s=1.0).learning_rate_scale for _ in range(20))]
    controller.close()
    assert scales == pytest.approx([3] * 21)
    with pytest.raises(InputError, match="give Controller your loop's learning_rate"):
        Controller(policy, knobs={"batch_groups": 8})


def test_bounds_hold():
    controller = Controller(knobs={"batch_groups": 4}, bounds={"batch_groups": (4, 12)}, quiet=True)
    assert max(each.after.batch_groups for each in drive(controller, 40)) == 12


def test_an_overlapped_loop_gets_more_staleness_and_a_better_split():
    controller = Controller(knobs={"trainers": 2, "max_staleness": 0}, fixed={"batch_groups": 32}, slots=8, quiet=True)
    for _ in range(80):
        trainers, limit = controller.knobs.trainers, controller.knobs.max_staleness
        train_s, sample_s = 90 / trainers, 30 / (8 - trainers)
        step_s = max(train_s, sample_s) if limit else train_s + sample_s
        controller.step(step_s=step_s, train_s=train_s, sample_s=sample_s, staleness=min(limit, 1), ess=0.99)
    assert controller.knobs.trainers == 6
    assert controller.knobs.max_staleness >= 1
    assert controller.knobs.batch_groups == 32


def test_a_knob_without_its_signals_holds_and_names_them(capsys):
    controller = Controller(knobs={"batch_groups": 2})
    decisions = [controller.step(step_s=4.5, noise_signal=math.nan) for _ in range(20)]
    assert {each.after.batch_groups for each in decisions} == {2}
    assert decisions[-1].reason == "missing_signals"
    assert "batch_groups holds, as it needs noise_signal and noise_variance" in decisions[-1].message
    assert capsys.readouterr().err.count("needs noise_signal") == 1


def test_the_rate_is_found_from_the_kl_of_a_step():
    controller = Controller("autopilot", knobs={}, fixed={"batch_groups": 8}, quiet=True)
    for _ in range(40):
        controller.step(step_s=1, step_kl=1e-6 * controller.learning_rate_scale**2, entropy=1.0)
    assert 10 < controller.learning_rate_scale <= 100


def test_advice_changes_nothing_and_is_printed(capsys):
    controller = Controller(knobs={"batch_groups": 2}, advise_only=True)
    assert {(each.after.batch_groups, each.learning_rate_scale) for each in drive(controller, 30)} == {(2, 1.0)}
    assert 1 <= capsys.readouterr().err.count("advice at step") <= 3


def test_a_restored_controller_decides_the_same_and_its_folder_has_each_step_once(tmp_path):
    first = Controller(knobs={"batch_groups": 2}, run_folder=tmp_path / "run", quiet=True)
    drive(first, 9)
    stored = json.dumps(first.state_dict())
    expected = drive(first, 20, first=9)
    first.close()
    with Controller(knobs={"batch_groups": 2}, run_folder=tmp_path / "run", quiet=True) as second:
        second.load_state_dict(json.loads(stored))
        assert drive(second, 20, first=9) == expected
    assert [each["step"] for each in records(tmp_path / "run/steps.jsonl")] == list(range(1, 30))


def test_its_metrics_are_served_and_its_folder_is_read_by_report_and_tune(tmp_path):
    port, run, tuned = free_port(), tmp_path / "run", tmp_path / "tuned.toml"
    with Controller(knobs={"batch_groups": 2}, run_folder=run, port=port, quiet=True) as controller:
        drive(controller, 40)
        metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert "trimtab_steps_total 40.0" in metrics
    assert (report := trimtab("report", run, "--out", tmp_path / "page.html")).status == 0, report.stderr
    assert "batch_groups" in (tmp_path / "page.html").read_text()
    assert (tune := trimtab("tune", run, "--out", tuned)).status == 0, tune.stderr
    assert load_policy(str(tuned)).start.batch_groups == controller.knobs.batch_groups > 2
    again = Controller(tuned, knobs={"batch_groups": 2}, quiet=True)
    assert again.knobs == controller.knobs
    assert 1 < again.learning_rate_scale <= controller.learning_rate_scale


def test_an_impossible_reading_doesnt_keep_a_run_from_being_tuned(tmp_path):
    run = tmp_path / "run"
    with Controller(knobs={"batch_groups": 2}, run_folder=run, quiet=True) as controller:
        drive(controller, 8)
        controller.step(step_s=1.0, ess=-1.0, decode=[(0.5, 1, 1, 0, -1.0)])
    assert (tune := trimtab("tune", run, "--out", tmp_path / "tuned.toml")).status == 0, tune.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"knobs": {"batch": 4}}, "batch_groups"),
        ({"knobs": {"max_staleness": 1}}, "batch_groups must be in knobs, or in fixed"),
        ({"knobs": {"batch_groups": 0}}, "nearest value that could work"),
        ({"knobs": {"batch_groups": 6}, "batch_multiple": 4}, "no multiple of 4"),
        ({"knobs": {"batch_groups": 4, "trainers": 2}}, "trainers needs slots"),
        ({"knobs": {"batch_groups": 4}, "bounds": {"batch_groups": (8, 16)}}, "around its start"),
    ],
)
def test_a_wrong_description_of_the_loop_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        Controller(**arguments)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"step_time": 1}, "no signal 'step_time'; the signals are step_s"),
        ({"step_s": "fast"}, "step_s can't be 'fast'"),
        ({"response_tokens": [[1, 2], [3]]}, "its groups differ in size"),
        ({"step_s": -1}, "negative"),
        ({"step_s": 1, "train_s": 2}, "it is a part of step_s"),
        ({"step_s": 1, "staleness": 2}, "give the loop's max_staleness"),
        ({"grad_norm": -0.1}, "grad_norm can't be -0.1: it is negative"),
        ({"response_tokens_mean": [812, 640]}, r"response_tokens_mean can't be \[812, 640\]"),
        ({"held_out_reward": "high"}, "held_out_reward can't be 'high'"),
        ({"held_out_reward": 0.5, "held_out_step": 2}, "this is only step 1"),
        ({"held_out_error": 0.01}, "means nothing without held_out_reward"),
        ({"reward_gain": 0.01}, "means nothing without reward_gain_error"),
    ],
)
def test_a_wrong_signal_is_refused_and_leaves_no_trace(given, cause):
    controller = Controller(knobs={"batch_groups": 4})
    before = controller.state_dict()
    with pytest.raises(InputError, match=cause):
        controller.step(**given)
    assert controller.state_dict() == before


def test_numpys_numbers_and_a_flat_list_of_lengths_are_understood(tmp_path):
    with Controller(knobs={"batch_groups": np.int64(2)}, group_size=np.int64(2), run_folder=tmp_path) as controller:
        for lengths in ([1, 2, 3, 4], np.array([[1, 2], [3, 4]])):
            controller.step(step_s=np.float32(1), response_tokens=lengths)
    steps = records(tmp_path / "steps.jsonl")
    assert [step["response_tokens"] for step in steps] == [[[1, 2], [3, 4]]] * 2
    with pytest.raises(InputError, match=r"run_folder .* is not empty"):
        Controller(knobs={"batch_groups": 2}, run_folder=tmp_path).start()


def test_the_signals_of_learning_reach_the_records_and_each_may_be_left_out(tmp_path):
    given = {"entropy": 0.5, "grad_norm": 0.25, "response_tokens_mean": 812}
    given |= {"reward_gain": -0.125, "reward_gain_error": 0.25}
    port, run = free_port(), tmp_path / "run"
    with Controller(knobs={"batch_groups": 4}, run_folder=run, port=port) as controller:
        controller.step(held_out_reward=0.25, held_out_step=0)
        controller.step(step_s=1, reward_gain=math.nan, reward_gain_error=0.1, grad_norm=math.inf, held_out_reward=None)
        for kind in (float, np.float32, lambda value: torch.tensor(float(value), requires_grad=True)):
            all_given = given | {"step_s": 4.2, "rewards": 0.61, "held_out_reward": 0.75}
            assert controller.step(**{name: kind(value) for name, value in all_given.items()}).alarm is None
        metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    steps = records(run / "steps.jsonl")
    assert [{name: step.get(name) for name in given} for step in steps] == [dict.fromkeys(given)] * 2 + [given] * 3
    assert [step.get("eval_reward_mean") for step in steps] == [0.25, None, 0.75, 0.75, 0.75]
    assert "trimtab_gradient_norm 0.25" in metrics
    assert '"eval"} 0.75' in metrics
    assert (report := trimtab("report", run, "--out", tmp_path / "page.html")).status == 0, report.stderr
    assert "On held-out prompts, reward went from 0.250 to 0.750" in (tmp_path / "page.html").read_text()


def test_a_drift_loss_counts_even_if_the_weights_moved_too_far_for_a_gain(tmp_path):
    with Controller(knobs={"batch_groups": 4}, run_folder=tmp_path) as controller:
        controller.step(step_s=1, reward_gain=None, reward_gain_error=None, drift_loss=0.25)
    assert records(tmp_path / "steps.jsonl")[0]["drift_loss"] == 0.25


@pytest.mark.parametrize(("limit", "staleness", "lag"), [(4, None, 3), (4, 1, 1), (0, None, 0)])
def test_the_tokens_lags_stand_in_for_a_staleness_that_is_left_out(tmp_path, limit, staleness, lag):
    with Controller(knobs={"batch_groups": 4}, fixed={"max_staleness": limit}, run_folder=tmp_path) as controller:
        controller.step(step_s=1, staleness=staleness, kl_by_lag={0: (100, 0.0), 4: (300, 0.01)})
    assert records(tmp_path / "steps.jsonl")[0]["staleness_mean"] == lag


def test_a_floor_under_the_kl_does_not_lower_the_rate_as_a_schedule_decays():
    def last_scale(floor):
        controller = Controller("autopilot", knobs={}, fixed={"batch_groups": 8}, quiet=True)
        for schedule in np.linspace(1, 0.01, 100):
            kl = floor + 1e-3 * (controller.learning_rate_scale * schedule) ** 2
            controller.step(step_s=1, step_kl=kl, kl_floor=floor, entropy=0.3, schedule_scale=schedule)
        return controller.learning_rate_scale

    assert 1 <= last_scale(2e-3) / last_scale(0.0) < 4


def test_something_else_is_not_taken_for_a_state():
    with pytest.raises(InputError, match="state_dict"):
        Controller(knobs={"batch_groups": 4}).load_state_dict({"state": {}, "param_groups": []})
