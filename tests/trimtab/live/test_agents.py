"""Real runs with an environment."""

import json
import os
from unittest import mock

import pytest

from benchmarks.agent_faults import survive
from tests import warm
from tests.trimtab.commands import records, settings, trimtab
from trimtab.config.shipped import write_example
from trimtab.report.command import report
from trimtab.simulation.calibration.run import scenario_of_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It moves a slot, lends, and evaluates, all while episodes wait, and it goes through these faults."""
    folder = tmp_path_factory.mktemp("agent")
    with mock.patch.dict(os.environ, warm.environment()):
        outcome = survive(folder, ["raise", "hang", "die", "runner"], seed=0)
    return folder / "run", outcome, (folder / "terminal.log").read_text()


def test_a_run_finishes_whole_through_moves_and_faults_of_environments_and_runners(run):
    folder, outcome, said = run
    assert (outcome.broken_laws, len(outcome.injected)) == ([], 4), said
    assert "the environment failed on row" in said
    assert [fault["what"] for fault in records(folder / "faults.jsonl")] == ["runner-0 was lost: its process died"]
    steps = records(folder / "steps.jsonl")
    assert (steps[-1]["role_moves"] > 1, any(step["lent"] for step in steps)) == (True, True)


def test_at_lag_0_the_trainer_agrees_with_the_sampler_and_evaluations_play_episodes(run):
    folder, _, said = run
    first, *_ = steps = records(folder / "steps.jsonl")
    assert (first["turns_mean"] > 1, first["logprob_gap"] < 1e-4, "log-probabilities differ" in said) == (
        True,
        True,
        False,
    )
    assert all(step["environment_wait_s"] > 0 for step in steps)
    evaluations = records(folder / "evals.jsonl")
    assert (evaluations[0]["step"], evaluations[-1]["step"]) == (0, len(steps))
    assert all(each["last_step"] == each["step"] and each["reward_mean"] > 0 for each in evaluations)


def test_the_report_shows_conversations_as_text_and_calibrate_fits_the_environment(run, tmp_path):
    messages = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "<b>"}}]},
        {"role": "tool", "name": "look", "content": "<b>see"},
    ]
    with (run[0] / "samples.jsonl").open("a") as samples:
        print(json.dumps({"step": 99, "prompt": "", "response": "", "messages": messages}), file=samples)
    report([run[0]], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("<h4>tool look</h4>" in page, page.count("&lt;b&gt;") == 2, "<b>see" in page) == (True, True, False)
    fitted = scenario_of_run(run[0])[0].environment
    assert (1 < fitted.turns <= fitted.max_turns <= 5, fitted.observation_tokens > 4, fitted.wait_s > 0.04) == (
        True,
    ) * 3


@pytest.fixture
def example(tmp_path):
    write_example("tool-use", tmp_path)
    return tmp_path / "job.toml", f"--out={tmp_path}/run", "--json"


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.slow])])
def test_the_example_learns_to_use_its_tool(example, engine):
    summary = trimtab("run", *example, *settings(rollout__engine=engine, train__target_reward=0.8)).json
    assert summary["reward_last"] > summary["reward_first"] + 0.3


def test_an_agent_on_the_openai_client_learns_to_use_its_tool(example):
    summary = trimtab("run", example[0].with_name("agent.toml"), *example[1:], "--set=train.target_reward=0.8").json
    first, *_ = records(example[0].with_name("run") / "steps.jsonl")
    assert summary["reward_last"] > summary["reward_first"] + 0.3
    assert (first["logprob_gap"] < 1e-4, first["forked_share"], first["tool_calls"] > 0) == (True, 0, True)


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "forked"), [("agents_sdk", 0), ("langgraph", 0), ("smolagents", 1)])
def test_an_agent_on_a_framework_trains(example, framework, forked):
    pytest.importorskip(framework.removesuffix("_sdk"))
    keys = settings(environment__agent=f"with_{framework}.py:run", train__steps=3, data__max_prompt_tokens=400)
    assert trimtab("run", example[0].with_name("agent.toml"), *example[1:], *keys).json["steps"] == 3
    first, *_ = records(example[0].with_name("run") / "steps.jsonl")
    assert (first["logprob_gap"] < 1e-4, first["forked_share"]) == (True, forked)


@pytest.mark.slow
def test_a_run_finishes_whole_through_faults_of_an_agent_and_its_endpoint(tmp_path):
    outcome = survive(tmp_path, ["disconnect", "silent", "hang", "runner", "kill"], seed=0, as_agent=True)
    assert (outcome.broken_laws, len(outcome.injected)) == ([], 5), (tmp_path / "terminal.log").read_text()


@pytest.mark.slow
def test_a_run_whose_environments_all_fail_stops_with_the_cause(example):
    code = example[0].with_name("boxes.py")
    code.write_text(code.read_text() + "\nimport itertools\ntries = itertools.count()\nsound = Boxes.reset\n")
    code.write_text(code.read_text() + "Boxes.reset = lambda *a, **k: 1 / 0 if next(tries) else sound(*a, **k)\n")
    ran = trimtab("run", *example)
    assert (ran.status, "the environment failed on" in ran.json["error"], "ZeroDivisionError" in ran.json["error"]) == (
        1,
        True,
        True,
    )


@pytest.mark.slow
def test_a_run_resumes_in_the_middle_of_episodes_and_outlives_its_slots(tmp_path):
    outcome = survive(tmp_path, ["kill", "terminate-all", "freeze-runner", "driver", "freeze-host"], seed=1)
    assert (outcome.broken_laws, len(outcome.injected)) == ([], 5), (tmp_path / "terminal.log").read_text()


@pytest.mark.slow
def test_a_single_turn_job_can_score_on_the_workers(job, tmp_path):
    keys = settings(reward__on_workers="true", train__steps=3, cluster__slots=2)
    summary = trimtab("run", job, f"--out={tmp_path}/run", "--json", *keys).json
    assert (summary["steps"], summary["reward_last"] > 0, (tmp_path / "run/logs/runner-0.log").exists()) == (
        3,
        True,
        True,
    )
