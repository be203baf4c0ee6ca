"""The plug-in in verl's real `fit`, as the light install puts it there. `verl_on_cpu.py` names the stand-ins."""

import ipaddress
import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.verl

RATE = 1e-4
SCRIPT = """
[batch_groups]
mode = "pinned"
[max_staleness]
mode = "pinned"
[learning_rate]
follow_batch = false
[start]
rate_scale = 0.5
[[script]]
step = 2
batch_groups = 32
max_staleness = 1
[[script]]
step = 4
batch_groups = 8
"""
SIZES = "data.train_batch_size=16", "A.actor.ppo_mini_batch_size=8"


def fit(folder, *overrides, policy=None):
    """Returns verl's own record of each step, and all that was printed."""
    (folder / "policy.toml").write_text(SCRIPT)
    (folder / "log.jsonl").unlink(missing_ok=True)
    given = [*SIZES, f"+trimtab.policy={policy or folder / 'policy.toml'}", *overrides]
    command = [sys.executable, Path(__file__).with_name("fit.py"), folder, *given]
    done = subprocess.run(command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    (folder / "printed.log").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-5000:]
    steps = lines_of(folder / "log.jsonl")
    assert all(ipaddress.ip_address(each.removeprefix("::ffff:")).is_loopback for each in steps[-1]["listening"])
    return steps, done.stdout


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def trimtab(folder, *arguments):
    command = [Path(sys.executable).with_name("trimtab"), *arguments, "--json"]
    return json.loads(subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout)


def column(steps, key):
    return [step.get(key) for step in steps]


def batches(steps):
    return [len(step["prompts"]) for step in steps]


def test_the_synchronous_trainer_obeys_on_two_ranks_and_resumes(tmp_path):
    job = "trainer.n_gpus_per_node=2 trainer.total_epochs=2 trainer.total_training_steps=8 trainer.test_freq=3"
    job = [*job.split(), "trainer.save_freq=3", "A.actor.optim.lr_warmup_steps=6"]
    steps, printed = fit(tmp_path, *job)
    assert "Traceback" not in printed
    assert batches(steps) == [16, 16, 32, 32, 8, 8, 8, 8]
    assert [row for step in steps for row in step["prompts"]] == [*range(96), *range(32)]
    assert column(steps, "training/epoch") == [0, 0, 0, 0, 1, 1, 1, 1]
    warmed = [0, 1 / 6, 2 / 6, 4 / 6, 1, 1, 1, 1]  # by the prompts done, as if each step had 16
    assert column(steps, "rates") == [pytest.approx([0.5 * RATE * share] * 2) for share in warmed]
    assert column(steps, "actor/lr") == pytest.approx([rates[0] for rates in column(steps, "rates")])

    order = steps[0]["order"]  # each rank has two halves of each of two updates
    halves = [set(order[start : start + 8] + order[32 + start : 40 + start]) for start in range(0, 32, 8)]
    assert [len(half) for half in halves] == [4] * 4

    run = tmp_path / "checkpoints/trimtab"
    records = lines_of(run / "steps.jsonl")
    assert column(records, "reward_mean") == pytest.approx(column(steps, "critic/score/mean"), abs=1e-6)
    assert [record.get("eval_reward_mean") is not None for record in records].count(True) == 3
    assert any(record.get("noise_variance") or record.get("noise_scale_groups") for record in records)
    assert trimtab(tmp_path, "report", run) and (tmp_path / "trimtab-report.html").exists()
    assert trimtab(tmp_path, "tune", run, "--out=tuned.toml", "--trials=0") and (tmp_path / "tuned.toml").exists()
    assert trimtab(tmp_path, "advise", "printed.log")["trainers"] == 2
    imported = trimtab(tmp_path, "import", "printed.log", "--out=job")
    assert "minibatches = 2" in (tmp_path / imported["job"]).read_text()
    assert not [name for name, why in imported["left_out"].items() if "doesn't know" in why]

    checkpoint = tmp_path / "checkpoints/global_step_3"
    again, printed = fit(tmp_path, *job, "trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}")
    assert "Traceback" not in printed
    for key in ("prompts", "rates", "training/epoch", "training/global_step"):
        assert column(again, key) == column(steps[3:], key)
    assert column(lines_of(run / "steps.jsonl"), "step") == list(range(1, 9))


def test_the_asynchronous_trainer_obeys_a_new_batch_and_limit(tmp_path):
    job = """trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.parameter_sync_step=2
        trainer.v1.separate_async.num_warmup_batches=2 A.rollout.nnodes=1 A.rollout.checkpoint_engine.backend=files
        trainer.total_training_steps=11"""
    steps, printed = fit(tmp_path, *job.split())
    assert "Traceback" not in printed
    assert batches(steps) == [16, 16, 32, 32] + [8] * 10
    assert column(steps, "threshold")[:4] == [8, 8, 2, 2]
    assert column(steps, "rates") == [pytest.approx([0.5 * RATE] * 2)] * 14
    lags = column(steps, "training/off_policy/trajectory_staleness_worst/max")
    assert lags[2] == 2 and max(lags[-4:]) <= 1  # a lowered limit is for the prompts sent after it
    assert column(steps, "outstanding")[:4] + column(steps, "outstanding")[-1:] == [32, 32, 32, 32, 8]
    assert not any(column(steps, "training/off_policy/evicted_samples"))
    records = lines_of(tmp_path / "checkpoints/trimtab/steps.jsonl")
    assert any(record.get("reward_gain") is not None for record in records)


@pytest.mark.slow
def test_advice_changes_nothing(tmp_path):
    job = "trainer.v1.trainer_mode=colocate_async", "trainer.total_training_steps=5", "+trimtab.advise_only=true"
    steps, printed = fit(tmp_path, *job, "A.actor.shuffle=True")
    assert "Traceback" not in printed
    assert "Trimtab only watches" in printed
    assert "Trimtab doesn't steer the batch, because actor.shuffle" in printed
    assert (batches(steps), column(steps, "threshold")) == ([16] * 5, [8] * 5)
    assert column(steps, "rates") == [[RATE] * 2] * 5
    assert len(lines_of(tmp_path / "checkpoints/trimtab/steps.jsonl")) == 5


@pytest.mark.slow
def test_autopilot_finds_a_rate_under_fsdp1_and_a_fault_in_it_stops_nothing(tmp_path):
    job = (
        "A.actor.strategy=fsdp trainer.n_gpus_per_node=2 A.actor.use_dynamic_bsz=False trainer.total_training_steps=10"
    )
    sizes = "A.actor.ppo_micro_batch_size_per_gpu=4", "A.rollout.log_prob_micro_batch_size_per_gpu=8"
    steps, printed = fit(tmp_path, *job.split(), *sizes, "+break_at=4", policy="autopilot")
    rates = [step["rates"][0] for step in steps]
    assert rates[0] < 0.1 * RATE and rates[3] > 2 * rates[0]
    assert set(rates[3:]) == {rates[3]} and len(rates) > 4
    assert printed.count("Traceback") == 1
    assert "Trimtab stops deciding, and leaves the settings as they are" in printed
