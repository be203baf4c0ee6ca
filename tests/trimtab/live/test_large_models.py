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
