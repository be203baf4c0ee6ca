import math
import signal

import pytest

from tests.trimtab.commands import ROOT, Command, free_port, records
from tests.trimtab.monitoring.scraping import scrape
from trimtab.errors import InputError
from trimtab.monitoring.playback import Playback
from trimtab.records.step_record import StepRecord
from trimtab.simulation import commands

SCENARIO = ROOT / "examples" / "scenarios" / "steady-8.toml"


def test_each_step_comes_when_it_is_due_and_a_slow_one_is_made_up_for():
    times = [1000.0]
    playback = Playback(60, lambda: times[-1], lambda seconds: times.append(times[-1] + seconds))
    playback.step(StepRecord(time_s=120))
    times.append(1005.0)
    playback.step(StepRecord(time_s=180))
    playback.step(StepRecord(time_s=360))
    assert times == [1000, 1002, 1005, 1006]


def test_serving_and_pacing_leave_the_result_alone(tmp_path):
    short = ["target_progress=10"]
    served = commands.simulate(SCENARIO, short, "default", 0, tmp_path / "served", port=free_port(), speed=1e6)
    assert served["hours"] == commands.simulate(SCENARIO, short, "default", 0, tmp_path / "plain")["hours"]


def test_bad_options_are_reported_before_a_folder_is_made(busy_port, tmp_path):
    for options, cause in [
        ({"port": busy_port}, "already in use"),
        ({"port": 0}, "port is 0"),
        ({"host": "127.0.0.2"}, "without a port"),
        ({"speed": 0.0}, "--speed is 0"),
        ({"speed": math.nan}, "--speed is nan"),
    ]:
        with pytest.raises(InputError, match=cause):
            commands.simulate(SCENARIO, [], "default", 0, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_simulate_serves_metrics_until_it_is_interrupted(tmp_path):
    port, out = free_port(), tmp_path / "run"
    options = (f"--port={port}", "--speed=300", "--set=target_progress=100000", f"--out={out}", "--json")
    command = Command("simulate", SCENARIO, *options)
    try:
        next(line for line in command.process.stderr if line.split()[0] == "4")
        found = scrape(port)
    finally:
        command.process.send_signal(signal.SIGINT)
    summary = command.wait().json
    assert (command.status, summary["status"]) == (130, "interrupted")
    assert 3 <= found["steps_total"] <= summary["steps"]
    assert found["slots/trainer"] + found["slots/sampler"] == 8
    assert records(out / "steps.jsonl")[2]["ledger"]["trained"] <= summary["groups"]["trained"]
    assert (out / "summary.json").exists()
