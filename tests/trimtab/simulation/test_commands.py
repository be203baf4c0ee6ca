import json
import re
from functools import partial

import pytest

from benchmarks.mishaps import tear
from tests.trimtab.commands import records, trimtab
from trimtab.config.profile import load_profile
from trimtab.errors import InputError
from trimtab.records.bottleneck import RECENT_STEPS, bottleneck
from trimtab.records.recorded_steps import read_run
from trimtab.simulation import commands
from trimtab.simulation.scenario import load_scenario

SCENARIO = """
gpus = 8
profile = "h100-qwen3-8b"
max_tokens = 4096
target_progress = 40

[[phase]]
at = 0.0
prompt_tokens = 300
response_tokens = 600
noise_scale_groups = 8

[[phase]]
at = 1.0
response_tokens = 1500
"""
QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    (tmp_path / "large.json").write_text(json.dumps(QWEN3_8B | {"num_hidden_layers": 300}))
    (tmp_path / "scenario.toml").write_text(SCENARIO)
    return tmp_path / "scenario.toml"


def test_simulate_writes_a_run_folder_that_repeats_and_calibrates_back_to_its_scenario(path, tmp_path):
    out = tmp_path / "run"
    summary = trimtab("simulate", path, "--out", out, "--seed=3", "--set=target_progress=100", "--json").json
    assert (summary["simulated"], summary["steps"]) == (True, len(records(out / "steps.jsonl")))
    assert (
        commands.simulate(out / "job.toml", [], str(out / "policy.toml"), 3, tmp_path / "again")["hours"]
        == summary["hours"]
    )

    commands.calibrate(out, tmp_path / "fitted.toml", "", "", None)
    truth, fitted = load_scenario(out / "job.toml"), load_scenario(tmp_path / "fitted.toml")
    assert fitted.profile.train_tokens_per_s == pytest.approx(truth.profile.train_tokens_per_s, rel=0.1)
    assert fitted.profile.decode.curve()(64.0, 1e5) == pytest.approx(truth.profile.decode.curve()(64.0, 1e5), rel=0.05)
    for phase in fitted.phase:
        assert phase.response_tokens == pytest.approx(600 + 900 * phase.at, rel=0.15)
        assert (phase.length_sigma, phase.within_group_sigma) == pytest.approx((0.8, 0.5), abs=0.12)
    assert commands.plan(out, [])["best"]["hours"] == pytest.approx(
        commands.plan(out / "job.toml", [])["best"]["hours"], 0.1
    )


@pytest.mark.parametrize("gpus", [3, 16])
def test_plan_follows_a_cluster_that_changes_size(path, tmp_path, gpus):
    event = [f"event=[{{at = 0.5, gpus = {gpus}}}]"]
    sync = commands.plan(path, event)["sync"]
    start = [f"start.{knob}={sync[knob]}" for knob in ("batch_groups", "concurrency")]
    assert commands.simulate(path, event + start, "sync", 0, tmp_path / "run")["hours"] == pytest.approx(
        sync["hours"], 0.15
    )


def test_plan_predicts_what_its_settings_then_take(path, tmp_path):
    plan = trimtab("plan", path, "--json").json
    best = plan["best"]
    start = [f"start.{knob}={best[knob]}" for knob in ("trainers", "batch_groups", "max_staleness", "concurrency")]
    assert commands.simulate(path, start, "static", 0, tmp_path / "run")["hours"] == pytest.approx(best["hours"], 0.1)
    assert best["gpu_hours"] == pytest.approx(8 * best["hours"])
    assert all(other["hours"] >= best["hours"] for other in plan["runners_up"])
    assert "bottleneck" in trimtab("plan", path).stdout


def test_compare_ranks_the_baselines_and_keeps_its_search(path, tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    first, second = trimtab("compare", path, "--json", env=cache), trimtab("compare", path, "--seed=1", env=cache)
    hours = first.json["hours"]
    assert len(hours) == 9
    assert hours["informed"] < 1.03 * min(hours[name] for name in hours if name != "best_swept")
    assert hours["best_swept"] < 1.03 * hours["best_static"]
    assert max(hours["best_static"], hours["controller"]) < min(hours["sync"], hours["even_split"])
    assert ("Searching" in first.stderr, "Searching" in second.stderr) == (True, False)
    assert "launch_plan" in second.stdout
    assert (first.json["wider"] is not None) == ("With gpus_per_slot" in second.stdout)


def test_first_principles_come_close_to_the_fitted_profile(path):
    derived = load_scenario(path, ['profile={model = "config.json", gpu = "H100"}']).profile
    keys = {"min_trainers", "kv_capacity_tokens", "train_tokens_per_s", "prefill_tokens_per_s", "load_s"}
    shipped = load_profile("h100-qwen3-8b")
    assert derived.model_dump(include=keys) == pytest.approx(shipped.model_dump(include=keys), rel=0.02)
    assert derived.decode.model_dump() == pytest.approx(shipped.decode.model_dump(), rel=0.05)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("gpus=2", "the model doesn't fit: its trainer needs at least 3 GPUs"),
        ("event=[{at = 0.5, gpus = 2}]", "the model doesn't fit"),
        ('profile={model = "large.json", gpu = "H100"}', "don't fit on 1 H100; raise profile.gpus_per_slot"),
        ("max_tokens=400000", "a sampler's KV cache holds 392000"),
        (
            "phase=[{at = 0.5, prompt_tokens = 1, response_tokens = 1, noise_scale_groups = 1}, {at = 0.2}]",
            "out of order",
        ),
        ("event=[{at = 0.5}]", "event[1]: this event changes nothing"),
        ("gpu=8", "did you mean gpus?"),
        ("profile=h100", "h100-qwen3-8b"),
        ("start.trainers=8", "from 3 to 7"),
    ],
)
def test_a_scenario_that_cant_work_exits_2_and_says_why(path, override, cause):
    command = trimtab("simulate", path, f"--set={override}", cwd=path.parent)
    assert command.status == 2
    assert cause in command.stderr
    assert not (path.parent / "runs").exists()


@pytest.mark.parametrize(
    "table",
    [
        "batch,kv_tokens,latency_ms\n1,1000,8.6\n10,2000,13.2\n20,40000,22\n40,10000,29\n",
        "Batch;KV tokens;Latency (ms)\n1;1000;8,6\n10;2000;13,2\n20;40 000;22\n40;10000;29\n",
    ],
)
def test_a_curve_from_a_table_serves_in_a_profile(path, tmp_path, table):
    (tmp_path / "table.csv").write_text(table)
    result = trimtab("calibrate", "table.csv", "--out=curve.toml", "--json", cwd=tmp_path).json
    assert result["fitted_ms"] == pytest.approx([8.6, 13.2, 22, 29], rel=1e-4)
    profile = load_scenario(path, ['profile={base = "h100-qwen3-8b", decode = "curve.toml"}']).profile
    assert profile.decode.per_sequence_ms == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("n,latency_ms\n1,2", "no column 'batch'"),
        ("batch,latency_ms\n1,2\n2,-3", "row 2 has '-3'"),
        ("batch;latency_ms\n1;8,600", "decimal point"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, table, cause):
    (tmp_path / "table.csv").write_text(table)
    with pytest.raises(InputError, match=cause):
        commands.calibrate(tmp_path / "table.csv", tmp_path / "out.toml", "batch", "latency_ms", None)


def test_torn_files_block_neither_calibration_nor_a_report(path, tmp_path):
    commands.simulate(path, [], "default", 0, run := tmp_path / "run")
    commands.calibrate(run, tmp_path / "whole.toml", "", "", None)
    tear(run)
    assert "incomplete" in commands.calibrate(run, tmp_path / "torn.toml", "", "", None)["notes"][-1]
    assert load_scenario(tmp_path / "torn.toml") == load_scenario(tmp_path / "whole.toml")
    assert trimtab("report", run, f"--out={tmp_path}/report.html").status == 0
    assert "summary.json is not JSON" in (tmp_path / "report.html").read_text()


def test_calibrate_replaces_only_its_own_file_and_only_if_it_is_unedited(path, tmp_path):
    (table := tmp_path / "table.csv").write_text("batch,latency_ms\n1,2\n2,3")
    calibrate, out = (
        partial(commands.calibrate, table, batch="batch", latency="latency_ms", kv_tokens=None),
        tmp_path / "c.toml",
    )
    with pytest.raises(InputError, match="didn't write it"):
        calibrate(path)
    calibrate(out), calibrate(out)
    out.write_text(edited := out.read_text() + "# mine\n")
    with pytest.raises(InputError, match="has been edited"):
        calibrate(out)
    assert (path.read_text(), out.read_text()) == (SCENARIO, edited)
    out.write_text(unsealed := re.sub("# Checksum.*\n", "", edited))  # as the first release wrote it
    calibrate(out)
    assert (tmp_path / "c.1.toml").read_text() == unsealed


def test_the_terminal_the_report_and_advise_give_one_verdict(path, tmp_path):
    keys = ['--set=profile={base = "h100-qwen3-8b", reward_s = 20.0}', "--set=reward_workers=1"]
    assert "Raise reward.workers" in trimtab("simulate", path, *keys, f"--out={tmp_path}/run").stderr
    code, sentence = bottleneck(read_run(tmp_path / "run")[1][-RECENT_STEPS:])
    advice = trimtab("advise", tmp_path / "run", "--json").json
    assert (code, advice["bottleneck"], advice["findings"]) == ("rewards", "reward", [sentence])
    assert trimtab("report", tmp_path / "run", f"--out={tmp_path}/page.html").status == 0
    assert sentence in (tmp_path / "page.html").read_text()
    assert trimtab("plan", path, *keys, "--json").json["bottleneck"] == "rewards"


def test_a_run_that_does_not_know_its_kv_cache_is_refused(path, tmp_path):
    run = tmp_path / "run"
    summary = commands.simulate(path, ["target_progress=5"], "static", 0, run)
    summary["limits"]["kv_capacity_tokens"] = None
    (run / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match="size of the samplers' KV cache"):
        commands.calibrate(run, tmp_path / "fitted.toml", "", "", None)
