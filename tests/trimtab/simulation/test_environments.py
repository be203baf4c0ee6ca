"""The controller, the performance model and the simulator, with an environment."""

import numpy as np
import pytest

from controller.knobs import Knobs
from controller.model.search import settings_of
from tests.scenarios import Run, scenario, static
from trimtab.errors import InputError
from trimtab.monitoring.metrics import Metrics
from trimtab.records.bottleneck import bottleneck
from trimtab.simulation.calibration.environment import fit_environment
from trimtab.simulation.planning.outlook import stretches_of
from trimtab.simulation.planning.plan import describe, plan

START = {"trainers": 12, "batch_groups": 16, "max_staleness": 8, "concurrency": 64}
PINNED = {"mode": "pinned"}


def agent(episodes=None, progress=20, **environment):
    values = {"turns": 3, "max_turns": 5, "observation_tokens": 300, "wait_s": 5} | environment
    start = START | ({"episodes": episodes} if episodes else {})
    return scenario(first={"response_tokens": 200}, environment=values, start=start, target_progress=progress)


@pytest.fixture(scope="module")
def capped():
    return Run(agent(max_episodes=64))


def test_a_waiting_episode_holds_no_seat_so_more_of_them_are_let_in():
    few, free = static(agent(episodes=64), episodes=PINNED), static(agent(episodes=64))
    assert {step["peak_episodes"] for step in few.steps} == {64}
    assert ([each["reason"] for each in free.changes[:1]], free.hours < few.hours / 3) == (["more_episodes"], True)
    assert free.steps[-1]["peak_episodes"] > 4 * START["concurrency"]
    assert all(step["staleness_max"] <= 8 and step["peak_episodes"] <= step["episodes"] for step in free.steps)


def test_advice_on_episodes_changes_nothing_and_an_unused_allowance_is_left_alone():
    advised = static(agent(episodes=64, progress=3), episodes={"mode": "advise"})
    assert (advised.changes, advised.decisions[0]["guard"]) == ([], "advise")
    assert not static(agent(episodes=1024, wait_s=0.01)).changes


def test_a_run_that_is_short_of_episodes_says_what_to_raise(capped):
    (warning,) = [each["warning"] for each in capped.decisions if each["warning"]]
    code, sentence = bottleneck(capped.records.steps[-20:])
    assert ("Raise environment.max_episodes" in warning, code, "max_episodes" in sentence) == (
        True,
        "environment",
        True,
    )
    assert plan(agent(max_episodes=64))["bottleneck"] == "environment"
    (metrics := Metrics()).step(capped.records.steps[-1])
    served = {sample.name: sample.value for family in metrics.collect() for sample in family.samples}
    assert served["trimtab_tool_calls_total"] == served["trimtab_environment_call_seconds_count"] > 0


def test_slow_calls_are_named_as_the_bottleneck():
    slow = agent(wait_s=1, slow_share=0.02, slow_wait_s=240, max_episodes=8192)
    code, sentence = bottleneck((steps := static(slow).records.steps)[-20:])
    assert (code, "slow calls" in sentence, plan(slow)["bottleneck"]) == ("environment", True, "slow_calls")
    fitted = fit_environment(steps)
    wanted = {"turns": 3, "observation_tokens": 300, "wait_s": 1, "wait_sigma": 0.5, "slow_wait_s": 240}
    assert {key: fitted[key] for key in wanted} == pytest.approx(wanted, rel=0.1)


@pytest.mark.parametrize("environment", [{}, {"wait_s": 0.1}, {"max_episodes": 128}, {"wait_s": 20, "reset_s": 10}])
def test_the_performance_model_predicts_the_simulated_step(environment):
    case = agent(environment.get("max_episodes", 1024), **environment)
    predicted = describe(case, stretches_of(case), Knobs(**START))
    assert predicted["step_s"] == pytest.approx(static(case, episodes=PINNED).mean("interval_s"), rel=0.2)


def test_rare_slow_calls_make_no_cliff_in_the_predicted_step_for_the_planner_to_hide_under():
    slow = agent(turns=5, wait_s=1, slow_share=0.01, slow_wait_s=240, max_episodes=8192)
    settings = settings_of(*(Knobs(12, batch, 8, 64) for batch in range(20, 200)))
    step_s = stretches_of(slow)[0].truth.predict(16, settings).step_s
    assert np.abs(np.diff(np.log(step_s))).max() < 1 / 20


def test_the_episodes_follow_a_higher_limit_at_once():
    run = static(
        agent(episodes=64, progress=2), max_staleness=PINNED | {"value": 1}, script=[{"step": 1, "max_staleness": 3}]
    )
    assert [step["episodes"] for step in run.steps[:2]] == [64, 128]


def test_a_pinned_value_must_be_within_the_jobs_limit():
    with pytest.raises(InputError, match=r"episodes\.value is 5000"):
        Run(agent(), episodes=PINNED | {"value": 5000})
