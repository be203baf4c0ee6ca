"""A long run is calibrated from a sample of its steps."""

import pytest

from tests.scenarios import changed
from trimtab.config.shipped import shipped_folder
from trimtab.records import recorded_steps
from trimtab.records.reading import read_records
from trimtab.records.step_record import StepRecord
from trimtab.simulation import commands
from trimtab.tuning.estimator import goodput
from trimtab.tuning.past_run import PastRun


def test_a_sample_of_a_runs_steps_gives_the_same_scenario_and_every_step_keeps_its_outline(tmp_path, monkeypatch):
    run = tmp_path / "run"
    commands.simulate(shipped_folder("examples") / "scenarios/steady-8.toml", ["target_progress=60"], "static", 0, run)
    whole = PastRun.read(run)
    assert whole.steps == list(map(StepRecord.from_json, read_records(run / "steps.jsonl")))
    monkeypatch.setattr(recorded_steps, "WHOLE_BYTES", (run / "steps.jsonl").stat().st_size / 3)
    sampled = PastRun.read(run)
    assert sum(step.has("response_tokens") for step in sampled.steps) < len(whole.steps) / 2
    assert sampled.knobs == whole.knobs
    assert sampled.scenario.profile.train_tokens_per_s == pytest.approx(whole.scenario.profile.train_tokens_per_s, 0.1)
    assert sampled.scenario.target_progress == pytest.approx(whole.scenario.target_progress, rel=0.25)


def test_a_trials_goodput_gains_nothing_from_steps_that_trained_nothing():
    step = StepRecord(groups=16, ess=1.0, staleness_mean=0.0, interval_s=1.0, time_s=1.0)
    empty = [changed(step, updated=False, interval_s=0.1, time_s=1 + number / 10) for number in range(1, 11)]
    assert goodput([step, *empty], 16) == pytest.approx(goodput([step], 16)) == 0.5
