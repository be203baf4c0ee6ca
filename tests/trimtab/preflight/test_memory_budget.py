import json

import pytest

from controller.policy import Policy
from tests.trimtab.commands import ROOT
from trimtab.config.job import load_job
from trimtab.config.profile import load_profile
from trimtab.errors import InputError
from trimtab.preflight.checks import preflight
from trimtab.preflight.machines import named_machine


@pytest.fixture
def fitted(job):
    """A shipped job, with the quickstart's tokenizer and data under its model's published shape."""

    def fit(name, *overrides):
        memory = load_profile(f"h100-{name}").memory
        sizes = {"hidden_size": memory.hidden, "intermediate_size": memory.intermediate, "head_dim": memory.head_dim}
        sizes |= {"num_attention_heads": memory.heads, "num_key_value_heads": memory.kv_heads}
        sizes |= {"num_hidden_layers": memory.layers, "vocab_size": memory.vocabulary, "max_position_embeddings": 40960}
        (job.parent / "model/config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
        paths = [f"model.name={job.parent}/model", f"data.path={job.parent}/train.jsonl"]
        paths.append(f"reward.function={job.parent}/rewards.py")
        return preflight(load_job(ROOT / f"examples/{name}/job.toml", [*paths, *overrides]), Policy(), named_machine)

    return fit


@pytest.mark.parametrize(("name", "gpus"), [("qwen3-8b", 8), ("qwen3-32b", 32)])
def test_the_shipped_jobs_fit_and_the_controller_is_held_to_what_fits(fitted, name, gpus):
    checked = fitted(name)
    assert checked.limits.slots * checked.job.cluster.gpus_per_slot == gpus
    assert max(sum(checked.memory[role].values()) for role in ("trainer", "sampler")) < 80 * 2**30
    assert 2 < checked.limits.min_trainers <= checked.job.start.trainers


@pytest.mark.parametrize(
    ("name", "overrides", "remedy"),
    [
        (
            "qwen3-32b",
            ["cluster.gpus_per_slot=1", "cluster.slots=32", "rollout.gpu_memory_share=0.8"],
            "gpus_per_slot = 2",
        ),
        ("qwen3-32b", ["cluster.slots=4", "start.trainers=2"], "model.lora_rank = 16"),
        ("qwen3-8b", ["start.trainers=1"], "raise start.trainers to 3"),
        ("qwen3-8b", ["train.activation_checkpointing=false"], "activation_checkpointing = true"),
        ("qwen3-8b", ["train.offload=false"], "train.offload = true"),
        ("qwen3-8b", ["cluster.gpus_per_slot=3"], "32 heads"),
    ],
)
def test_a_layout_that_cant_fit_is_refused_with_what_would_make_it_fit(fitted, name, overrides, remedy):
    with pytest.raises(InputError, match=remedy):
        fitted(name, *overrides)
