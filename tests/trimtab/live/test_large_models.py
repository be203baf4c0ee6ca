"""LoRA, broadcasts, tensor parallelism and `bench` in whole runs."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.mishaps import limit_memory
from tests.trimtab.commands import ROOT, records, settings, trimtab
from trimtab.config.profile import load_profile

LORA = settings(
    model__lora_rank=8, model__merge_lora="true", train__learning_rate=1e-3, cluster__weight_sync="broadcast"
)


def test_bench_takes_a_lora_job_through_every_path_and_its_adapter_loads(job, tmp_path):
    from peft import PeftModel

    keys = (*LORA, *settings(cluster__slots=3, cluster__cpu_share=1.0, train__activation_checkpointing="true"))
    command = trimtab("bench", job, f"--out={tmp_path}/profile.toml", f"--run-folder={tmp_path}/bench", "--json", *keys)
    assert command.status == 0, command.stdout + command.stderr
    assert len(command.json["checks"]) == 6
    assert load_profile(str(tmp_path / "profile.toml")).transport == "broadcast"

    run = tmp_path / "bench/run"
    base, merged = (AutoModelForCausalLM.from_pretrained(folder) for folder in (job.parent / "model", run / "merged"))
    tokens = torch.tensor([[5, 12, 7, 13]])
    untrained = base(tokens).logits
    adapted = PeftModel.from_pretrained(base, run / "model")(tokens).logits
    assert torch.allclose(adapted, merged(tokens).logits, atol=1e-3)
    assert not torch.allclose(adapted, untrained, atol=1e-2)
    saved = sum(file.stat().st_size for file in run.glob("checkpoints/*/*.distcp"))
    assert saved < (job.parent / "model/model.safetensors").stat().st_size


def test_a_trainer_that_runs_out_of_memory_takes_the_same_step_in_smaller_passes(job, tmp_path):
    script = "script = [{step = 2, batch_groups = 64}]\n"
    (tmp_path / "policy.toml").write_text(script + (ROOT / "policies/static.toml").read_text())
    keys = settings(cluster__slots=2, train__steps=3, train__micro_batch_tokens=2**17, train__noise_every_steps=100)
    out, limit = tmp_path / "out", limit_memory(tmp_path, 3000)
    command = trimtab("run", job, f"--policy={tmp_path}/policy.toml", f"--out={out}", "--json", limit, *keys)

    assert command.status == 0, command.stderr
    assert "the trainer ran out of memory" in command.stderr
    assert (command.json["faults"], command.json["micro_batch_tokens"] < 2**17) == (0, True)
    last = records(out / "steps.jsonl")[-1]
    assert (last["step"], last["groups"], last["updated"]) == (3, 64, True)


TOO_LARGE_FOR_ONE_RANK = """
import torch

def loss(inputs):
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() == 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return -inputs.advantages * inputs.logprobs
"""


def test_a_trainer_that_runs_out_of_memory_after_a_role_move_goes_back_and_loses_no_step(job, tmp_path):
    job.with_name("loss.py").write_text(TOO_LARGE_FOR_ONE_RANK)
    script = "script = [{step = 2, trainers = 1}, {step = 4, trainers = 1}]\n"
    (tmp_path / "policy.toml").write_text(script + (ROOT / "policies/static.toml").read_text())
    keys = settings(cluster__slots=3, start__trainers=2, train__steps=6, train__micro_batch_tokens=4)
    keys += settings(algorithm__loss=f"{job.parent}/loss.py:loss", start__batch_groups=2, rollout__group_size=4)
    command = trimtab("run", job, f"--policy={tmp_path}/policy.toml", f"--out={tmp_path}/out", "--json", *keys)
    assert command.status == 0, command.stderr
    assert "ran out of memory on 1 slots, so it goes back to 2" in command.stderr
    assert (command.json["faults"], command.json["prompts_failed"], command.json["limits"]["min_trainers"]) == (1, 0, 2)
    assert [step["step"] for step in records(tmp_path / "out/steps.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert not (tmp_path / "out/logs/undone-steps.jsonl").exists()


def test_ranks_that_share_sequences_learn_through_role_moves_and_a_resume(job, tmp_path):
    script = "script = [{step = 4, trainers = 4}, {step = 8, trainers = 3}, {step = 12, trainers = 2}]\n"
    (tmp_path / "policy.toml").write_text(script + (ROOT / "policies/static.toml").read_text())
    keys = settings(cluster__slots=5, start__trainers=2, train__context_parallel=2, cluster__cpu_share=1.0)
    keys += settings(train__learning_rate=3e-4, start__max_staleness=1, start__batch_groups=16)
    arguments = "run", job, f"--out={tmp_path}/out", "--resume", "--json", *keys
    first = trimtab(*arguments, f"--policy={tmp_path}/policy.toml", "--set=train.steps=16")
    assert (first.status, first.json["role_moves"], first.json["faults"]) == (0, 3, 0), first.stderr
    assert "up to 1 of the trainer's ranks will be left without work" in first.stderr
    resumed = trimtab(*arguments, "--policy=static", *settings(train__steps=24, cluster__slots=3))
    assert resumed.status == 0, resumed.stderr
    steps = records(tmp_path / "out/steps.jsonl")
    rewards = [step["reward_mean"] for step in steps]
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.15
    assert (steps[-1]["noise_scale_groups"] > 0, steps[-1]["kl_from_start"] > 0) == (True, True)


@pytest.mark.slow
@pytest.mark.vllm
def test_two_way_tensor_parallel_samplers_take_an_adapter_in_flight_and_change_role(job, tmp_path):
    script = "script = [{step = 3, max_staleness = 0}, {step = 6, trainers = 2}, {step = 9, trainers = 1}]\n"
    (tmp_path / "policy.toml").write_text(script + (ROOT / "policies/static.toml").read_text())
    keys = settings(rollout__engine="vllm", cluster__slots=2, cluster__gpus_per_slot=2, cluster__cpu_share=1.0)
    keys += settings(train__steps=12, rollout__max_tokens=16, start__batch_groups=6, rollout__cpu_kv_cache_gb=0.1)
    arguments = "run", job, f"--policy={tmp_path}/policy.toml", f"--out={tmp_path}/out", "--json", *LORA, *keys
    command = trimtab(*arguments, cold=True)
    assert command.status == 0, command.stderr
    assert (command.json["role_moves"], command.json["faults"], command.json["weight_sync"]) == (2, 0, "broadcast")
    steps = [step for step in records(tmp_path / "out/steps.jsonl") if step["updated"]]
    fresh = [step["logprob_gap"] for step in steps if step["staleness_max"] == 0]
    assert len(fresh) >= 4
    assert max(fresh) < 1e-4
    assert command.processes() == []
