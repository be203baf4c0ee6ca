"""Whole runs, on a real private Ray cluster."""

import ipaddress
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab as api
from tests.trimtab.commands import Command, records, settings, trimtab, wait_for_steps
from trimtab.config.job import load_job
from trimtab.config.policy_file import load_policy

SCRIPT = """
trainers.mode = "pinned"
batch_groups.mode = "pinned"
max_staleness.mode = "pinned"
concurrency.mode = "pinned"
lending.mode = "pinned"
learning_rate = { tolerance = 0.01, rise_on_bound = true }  # or a noise scale under 8 would leave the rate alone
script = [
    {step = 3, trainers = 2, batch_groups = 12},
    {step = 9, max_staleness = 0, concurrency = 8},
    {step = 14, trainers = 1, max_staleness = 2, concurrency = 64},
    {step = 22, trainers = 3},
    {step = 27, trainers = 2, concurrency = 16, lending = true},
]
"""


def _words_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def run(request, tmp_path_factory):
    """A scripted run, from a folder whose own modules have the names of ours and are on the path."""
    folder = tmp_path_factory.mktemp("a user's folder")
    assert trimtab("init", folder).status == 0
    for name in ("trainer", "sampler", "controller"):
        (folder / f"{name}.py").write_text("raise ImportError('this is the user`s own module')")
    (folder / "script.toml").write_text(SCRIPT)
    overrides = settings(
        rollout__engine=request.param,
        rollout__temperature=0.8,
        cluster__slots=3,
        cluster__cpu_share=1.0,
        start__trainers=1,
        start__max_staleness=2,
        start__concurrency=32,
        train__max_groups=440,
        train__learning_rate=1e-4,
    )
    arguments = ("run", "job.toml", "--policy=script.toml", "--out=out", "--json", *overrides)
    command = Command(*arguments, cwd=folder, env={"PYTHONPATH": str(folder)}, cold=True)
    out = folder / "out"
    wait_for_steps(command, out, 6)
    started = command.processes()
    scripts = {Path(word).name for process in started for word in _words_of(process)}
    sockets = [socket for socket in psutil.net_connections() if socket.pid in {process.pid for process in started}]
    assert command.wait().status == 0, command.stderr
    return SimpleNamespace(
        command=command, out=out, steps=records(out / "steps.jsonl"), started=started, sockets=sockets, scripts=scripts
    )


def test_it_learns(run):
    summary = run.command.json
    assert summary["reward_last"] > summary["reward_first"] + 0.2
    assert run.steps[-1]["response_tokens_mean"] > run.steps[0]["response_tokens_mean"]


def test_the_distance_from_the_start_is_measured_now_and_then_and_in_the_last_step(run):
    readings = {step["step"]: step["kl_from_start"] for step in run.steps if step.get("kl_from_start") is not None}
    assert max(readings) == len(run.steps)
    assert len(readings) <= 1 + len(run.steps) / 20
    assert min(readings.values()) > 1e-3


def test_the_summary_balances_and_each_prompt_is_trained_once(run):
    summary = run.command.json
    assert summary == json.loads((run.out / "summary.json").read_text())
    assert (summary["format_version"], summary["status"], summary["simulated"]) == (1, "finished", False)
    assert summary["groups"] == {"issued": 440, "trained": 440, "dropped": 0, "failed": 0, "outstanding": 0}
    assert [step["step"] for step in run.steps] == list(range(1, summary["steps"] + 1))
    assert len({row for step in run.steps for row in step["prompt_ids"]}) == 440


def test_every_knob_really_moves(run):
    steps = {step["step"]: step for step in run.steps}
    assert run.command.json["role_moves"] == 4
    assert [(steps[n]["trainers"], steps[n]["samplers"]) for n in (3, 9, 16)] == [(1, 2), (2, 1), (1, 2)]
    assert [len(steps[n]["prompt_ids"]) for n in (3, 8)] == [8, 12]
    assert steps[8]["learning_rate"] > steps[3]["learning_rate"] == 1e-4
    assert steps[14]["staleness_max"] == 0 < max(step["staleness_max"] for step in run.steps) <= 2

    def fullest(step):
        return max(reading["sequences"] / reading["steps"] for reading in steps[step]["decode"])

    assert fullest(14) <= 8 < 32 < max(fullest(step) for step in range(16, 22))
    changes = [decision for decision in records(run.out / "decisions.jsonl") if decision["before"] != decision["after"]]
    assert [(decision["step"], decision["reason"]) for decision in changes] == [
        (n, "scripted") for n in (3, 9, 14, 22, 27)
    ]
    assert "trainers 1 -> 2, batch_groups 8 -> 12" in run.command.stderr


def test_trainer_slots_sample_when_lent(run):
    assert not any(step["lent"] for step in run.steps[:22])
    assert any(step["lent"] and step["samplers"] == 0 for step in run.steps)
    assert any(step["lent"] and step["samplers"] == 1 for step in run.steps[29:])


def test_a_scenario_calibrated_from_the_run_can_be_planned_and_simulated(run, tmp_path):
    assert trimtab("calibrate", run.out, "--out", tmp_path / "fitted.toml").status == 0
    assert trimtab("plan", run.out, "--json").json == trimtab("plan", tmp_path / "fitted.toml", "--json").json
    assert trimtab("simulate", "fitted.toml", "--json", cwd=tmp_path).json["status"] == "finished"


def test_samplers_hold_the_trainers_weights_after_updates_and_moves(run):
    fresh = [step["logprob_gap"] for step in run.steps if step["staleness_max"] == 0]
    stale = [step["logprob_gap"] for step in run.steps if step["staleness_mean"] >= 1 and step["updated"]]
    assert len(fresh) >= 3
    assert max(fresh) < 1e-4 < max(stale)


def test_slot_time_sums_to_wall_time(run):
    assert sum(sum(step["slot_s"].values()) for step in run.steps) == pytest.approx(3 * run.steps[-1]["time_s"])


def test_the_run_folder_can_be_read_back(run):
    assert load_job(run.out / "job.toml").cluster.slots == 3
    assert len(load_policy(str(run.out / "policy.toml")).script) == 5
    model, tokenizer = (kind.from_pretrained(run.out / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    answer = model.generate(**tokenizer("3+5+1+9+2+6+5+3=", return_tensors="pt"), max_new_tokens=50)
    assert tokenizer.decode(answer[0], skip_special_tokens=True).endswith("1+3=4;#4")


def test_it_stays_on_loopback_and_leaves_no_process(run):
    addresses = {ipaddress.ip_address(end.ip) for socket in run.sockets for end in (socket.laddr, socket.raddr) if end}
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    assert len(run.started) > 5
    assert run.command.processes() == []


def test_ray_starts_no_autoscaler_api_server_or_log_forwarder(run):
    assert run.scripts & {"raylet", "monitor.py", "dashboard.py", "log_monitor.py"} == {"raylet"}


def test_one_slot_trains_and_is_steered_through_its_policy_file_until_interrupted(job, tmp_path):
    out = tmp_path / "out"
    arguments = settings(cluster__slots=1, train__max_groups=10**6)
    command = Command("run", job, "--policy=static", f"--out={out}", "--json", *arguments, cold=True)

    def edit(text):
        """Returns the first step that must follow it, once six more are done."""
        (out / "policy.toml").write_text(text)
        step = (out / "steps.jsonl").read_text().count("\n")
        wait_for_steps(command, out, step + 8)
        return step + 2

    wait_for_steps(command, out, 2)
    pinned = (out / "policy.toml").read_text().replace("[batch_groups]", "[batch_groups]\nvalue = 5")
    edited = edit(pinned)
    edit("[batch_groups]\nvalu = 3")
    on_policy = edit(pinned.replace("pool_batches = 0", "pool_batches = 3").replace('"continue"', '"restart"'))
    command.process.send_signal(signal.SIGTERM)

    assert (command.wait().status, command.json["status"]) == (130, "interrupted")
    steps = records(out / "steps.jsonl")
    assert {step["batch_groups"] for step in steps[edited - 1 :]} == {5}
    assert command.stderr.count("did you mean batch_groups.value?") == 1
    assert {step["staleness_max"] for step in steps[on_policy:]} == {0}
    assert command.json["groups"]["dropped"] > 0
    rows = [row for step in steps for row in step["prompt_ids"]]
    assert len(rows) == len(set(rows)) == command.json["groups"]["trained"]
    assert command.json["steps"] == len(steps)
    assert (out / "model" / "model.safetensors").exists()
    assert command.processes() == []


@pytest.mark.usefixtures("warm_workers")
def test_a_reward_that_keeps_failing_ends_the_run_with_its_error(job, tmp_path):
    (job.parent / "rewards.py").write_text("def score(answer):\n    return 1 / (answer == '6')\n")
    with pytest.raises(api.RunError, match=r"(?s)max_failed_share.*ZeroDivisionError.*rewards.py, line 2"):
        api.run(job, out=tmp_path / "out", overrides={"cluster.slots": 2, "start.trainers": 1})
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert summary["status"] == "failed"
    assert summary["groups"]["failed"] > 10
    assert summary["checkpoint"] or not summary["steps"]
    assert (tmp_path / "out" / "model" / "model.safetensors").exists()
