import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.scenarios import Run, scenario, static
from trimtab.records.bottleneck import CODES, bottleneck, verdict_on
from trimtab.records.step_record import StepRecord
from trimtab.records.time_shares import Shares

FED = {"interval_s": 10.0, "train_s": 9.5, "publish_s": 0.3, "slot_s": {"generating": 38.0, "blocked": 2.0}}
IDLE = {"generating": 20.0, "blocked": 20.0}


@pytest.fixture(scope="module")
def simulated():
    return Run(scenario(target_progress=30, start={"trainers": 14}))


@pytest.mark.parametrize(
    ("code", "start", "keys"),
    [
        ("sampling", {"trainers": 15, "max_staleness": 8}, {}),
        ("training", {"trainers": 3, "max_staleness": 8}, {}),
        ("weight_sync", {"trainers": 8, "max_staleness": 8}, {"event": [{"at": 0.0, "sync_s": 30.0}]}),
        ("staleness_limit", {"trainers": 4, "max_staleness": 0}, {}),
        ("stragglers", {"trainers": 8, "max_staleness": 3, "concurrency": 128}, {"max_tokens": 16384}),
    ],
)
def test_a_run_set_up_with_one_fault_is_diagnosed_with_it(code, start, keys):
    run = static(scenario(target_progress=15, start=start, **keys))
    assert bottleneck(run.records.steps[5:])[0] == code


@pytest.mark.parametrize(
    ("code", "changes", "evidence"),
    [
        ("balanced", {}, "compute 95%"),
        ("switching", {"train_s": 5.0, "move_s": 4.0}, "stand still 40%"),
        ("rewards", {"train_s": 3.7, "reward_s": 8.0, "slot_s": IDLE}, "wait 60%"),
        ("weight_sync", {"train_s": 4.0, "load_s": 6.0}, "takes 60%"),
        ("balanced", {"load_s": 6.0}, "compute 95%"),
        ("sampling", {"train_s": 3.7, "samplers": 0, "slot_s": IDLE}, "take turns"),
    ],
)
def test_the_sentence_gives_the_evidence(code, changes, evidence):
    found, sentence = bottleneck([StepRecord(**FED | changes)])
    assert found == code
    assert evidence in sentence


def test_steps_without_an_interval_are_timed_from_the_one_before(simulated):
    older = [StepRecord.from_json(step, step.keys() - {"interval_s"}) for step in simulated.steps]
    assert bottleneck(older) == bottleneck(simulated.records.steps)
    assert bottleneck(older[5:]) == bottleneck(simulated.records.steps[6:])


def test_no_timings_give_no_diagnosis():
    assert bottleneck([])[0] == bottleneck([StepRecord(step=3)])[0] == "unknown"


@given(data=st.data())
def test_any_field_may_be_missing(simulated, data):
    step = simulated.steps[10]
    lost = data.draw(st.sets(st.sampled_from(sorted(step))))
    blanks = {key: math.nan if isinstance(step[key], float) else None for key in lost}
    for damaged in (step | blanks, step | dict.fromkeys(lost), {key: step[key] for key in step.keys() - lost}):
        code, sentence = bottleneck([StepRecord.from_json(damaged)] * 2)
        assert code in CODES
        assert "nan" not in sentence


@pytest.mark.parametrize(
    ("phases", "samplers_idle", "code"),
    [
        ({"sampling": 0.05, "training": 0.91, "weight_sync": 0.04}, 0.0, "balanced"),
        ({"sampling": 0.05, "training": 0.91, "weight_sync": 0.04}, 0.25, "training"),
        ({"sampling": 0.01, "training": 0.9, "weight_sync": 0.09}, 0.0, "training"),
        ({"sampling": 0.3, "training": 0.7}, 0.0, "training"),
        ({"sampling": 0.5, "training": 0.5}, 0.5, "sampling"),
        ({"sampling": 0.1, "training": 0.3, "checkpoint": 0.6}, 0.0, "checkpoint"),
    ],
)
def test_timers_alone_name_the_longest_phase_unless_the_trainers_are_fed(phases, samplers_idle, code):
    assert verdict_on(Shares(phases, samplers_idle)).code == code
