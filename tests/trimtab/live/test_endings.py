"""Runs that end badly: what they save, and what they say."""

import json
import re

import psutil
from safetensors.torch import load_file, save_file

from benchmarks.mishaps import POISON, add_poison, contents, limit_memory
from tests.trimtab.commands import Command, records, settings, trimtab, wait_for_steps


def process_of(out, slot):
    return psutil.Process(int(re.search(r"process (\d+)", (out / f"logs/slot-{slot}.log").read_text())[1]))


def change_weights(model, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, model / "model.safetensors")


def test_a_run_that_fails_saves_its_last_step_and_its_adapter_resumes_on_no_other_base(job, tmp_path):
    out = tmp_path / "out"
    keys = settings(cluster__slots=2, cluster__max_recoveries=0, model__lora_rank=2, train__max_groups=10**6)
    command = Command(*(arguments := ("run", job, "--policy=static", f"--out={out}", "--resume", "--json", *keys)))
    wait_for_steps(command, out, 3)
    process_of(out, 1).kill()
    assert (command.wait().status, "over cluster.max_recoveries" in command.json["error"]) == (1, True)
    steps = records(out / "steps.jsonl")
    assert command.json["checkpoint"].endswith(f"step-{len(steps):06}")
    assert command.json["updates"] == sum(step["updated"] for step in steps) > 0
    position = json.loads((out / f"checkpoints/step-{len(steps):06}/run.json").read_text())["progress"]["position"]
    assert position["taken"] == len(position["owed"]) + sum(step["groups"] for step in steps)

    change_weights(job.parent / "model", lambda tensors: tensors["model.norm.weight"][5].add_(0.01))
    before, refused = contents(out), trimtab(*arguments)
    assert (refused.status, "base model" in refused.stderr, contents(out) == before) == (2, True, True)


def test_a_run_with_no_update_says_so(job, tmp_path):
    (job.parent / "rewards.py").write_text("def score(response):\n    return 0")
    command = trimtab("run", job, f"--out={tmp_path}/out", *settings(cluster__slots=1, train__steps=2))
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["steps"], summary["updates"]) == (2, 0)
    assert summary["warnings"][-1].startswith("None of the 2 steps changed the model")
    assert command.stdout.startswith("Ended with the model unchanged")


def test_a_model_whose_file_lacks_a_weight_is_refused(job, tmp_path):
    change_weights(job.parent / "model", lambda tensors: tensors.pop("lm_head.weight"))
    command = trimtab("run", job, f"--out={tmp_path}/out", *settings(cluster__slots=1))
    assert (command.status, "lack 1 of its weights: lm_head.weight" in command.stderr) == (2, True)


def test_a_prompt_too_long_for_the_trainers_memory_is_left_out(job, tmp_path):
    out, config, data = tmp_path / "out", job.parent / "model/config.json", job.parent / "train.jsonl"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 10**4}))
    rows = data.read_text().splitlines(True)
    data.write_text("".join([*rows[:160], json.dumps({"prompt": "1+" * 3000 + "1=", "answer": "1"}), *rows[160:]]))
    (job.parent / "rewards.py").write_text("import random\ndef score(response):\n    return random.random()")
    keys = settings(cluster__slots=2, data__shuffle="false", data__max_prompt_tokens=8000, train__steps=50)
    keys += settings(rollout__group_size=2, rollout__max_tokens=16, start__batch_groups=4, cluster__timeout_s=120)
    command = trimtab("run", job, "--policy=static", f"--out={out}", "--json", limit_memory(tmp_path, 3000), *keys)
    assert (command.status, command.json["updates"], command.json["faults"]) == (0, 50, 0), command.stderr
    assert any(warning.startswith("Row 160 is left out") for warning in command.json["warnings"])


def test_one_slot_outlives_a_poisonous_held_out_prompt_and_saves_its_work_when_the_data_turns_bad(job, tmp_path):
    out, data, held_out = tmp_path / "out", job.parent / "train.jsonl", job.parent / "held-out.jsonl"
    add_poison(job.parent / "model")
    held_out.write_text(json.dumps({"prompt": f"1+{POISON}=", "answer": "1"}))
    rows = data.read_text().splitlines(True)[:1000]
    rows[61:101:2] = [row.replace("=", "?") for row in rows[61:101:2]]  # the check before the run samples even rows
    data.write_text("".join(rows))
    tokenizer = json.loads((file := job.parent / "model/tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["?"] = 99
    file.write_text(json.dumps(tokenizer))
    keys = settings(cluster__slots=1, data__shuffle="false", eval__path=held_out, eval__every_steps=1000)
    command = trimtab("run", job, "--policy=static", f"--out={out}", "--json", *keys)
    assert "11 rows can't be used" in command.json["error"], command.stderr
    summary = json.loads((out / "summary.json").read_text())
    assert summary["checkpoint"].endswith(f"step-{len(records(out / 'steps.jsonl')):06}")
    assert (summary["faults"], records(out / "evals.jsonl")[0]["failed"]) == (2, 1)


def test_a_run_whose_raylet_is_killed_leaves_a_summary_that_reports_and_calibrates(job, tmp_path):
    out = tmp_path / "out"
    command = Command("run", job, f"--out={out}", *settings(cluster__slots=2, train__max_groups=10**6))
    wait_for_steps(command, out, 12)
    next(process for process in command.processes() if process.name() == "raylet").kill()
    assert (command.wait().status, command.kill_and_find_survivors()) == (1, [])
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["status"], summary["steps"]) == ("failed", len(records(out / "steps.jsonl")))
    assert "raylet" in summary["error"] and summary["error"] in command.stderr
    assert "warning: The expected answer" not in command.stderr
    assert trimtab("report", out, f"--out={tmp_path}/page.html").status == 0
    assert "ended abruptly" in (tmp_path / "page.html").read_text()
    assert trimtab("calibrate", out, f"--out={tmp_path}/scenario.toml").status == 0
