import json
import subprocess
import sys

import pytest

from controller.policy import Policy
from tests.trimtab.commands import ROOT
from trimtab.config.job import load_job
from trimtab.config.profile import load_profile
from trimtab.errors import InputError
from trimtab.preflight.checks import preflight
from trimtab.preflight.machines import named_machine, this_machine

LONG = ["rollout.max_tokens=65536", "cluster.slots=32", "start.trainers=16"]


@pytest.fixture
def fitted(job):
    """A shipped job, with the quickstart's tokenizer and data under its model's published shape."""

    def fit(name, *overrides):
        memory = load_profile(f"h100-{name}").memory
        sizes = {"hidden_size": memory.hidden, "intermediate_size": memory.intermediate, "head_dim": memory.head_dim}
        sizes |= {"num_attention_heads": memory.heads, "num_key_value_heads": memory.kv_heads}
        sizes |= {"num_hidden_layers": memory.layers, "vocab_size": memory.vocabulary, "max_position_embeddings": 2**17}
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
        ("qwen3-8b", ["train.context_parallel=3"], "choose from 1, 2, 4, 8, 16, 32"),
        ("qwen3-8b", ["train.context_parallel=16"], "only 8 ranks"),
        ("qwen3-32b", ["rollout.gpu_memory_share=0.95"], "a weight load needs 4.9 GB .* lower that to 0.93"),
        ("qwen3-32b", LONG, "set train.context_parallel = 2"),
    ],
)
def test_a_layout_that_cant_fit_is_refused_with_what_would_make_it_fit(fitted, name, overrides, remedy):
    with pytest.raises(InputError, match=remedy):
        fitted(name, *overrides)


def test_32b_at_64k_tokens_fits_on_64_gpus_if_ranks_share_a_sequence(fitted):
    checked = fitted("qwen3-32b", *LONG, "train.context_parallel=2")
    assert (checked.limits.min_trainers <= 16, any("context_parallel" in each for each in checked.warnings)) == (
        True,
        False,
    )


def test_passes_grow_to_what_fits_on_as_few_trainers_unless_the_job_sets_them(fitted, job):
    short = ["rollout.max_tokens=512", "algorithm.kl_coef=0.01"]
    given = fitted("qwen3-8b", *short, "train.micro_batch_tokens=4096")
    unset = given.job.model_copy(update={"train": type(given.job.train)()})
    grown = preflight(unset, Policy(), named_machine)
    assert (given.job.train.micro_batch_tokens, grown.limits.min_trainers) == (4096, given.limits.min_trainers)
    assert 12_000 < grown.job.train.micro_batch_tokens < 16_384


def test_a_model_without_plain_attention_cant_share_sequences(job):
    config = job.parent / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "mistral", "sliding_window": 4}))
    with pytest.raises(InputError, match="needs plain causal attention"):
        preflight(load_job(job, ["train.context_parallel=2"]), Policy(), lambda cluster: this_machine(cluster.device))


def test_the_budget_is_at_most_a_tenth_above_what_the_real_trainer_takes_in_a_rehearsal():
    """A few layers keep it short. The trainer goes through a role move, lending and a checkpoint."""
    options = ["--layers=3", "--trainers=2", "--trainers=1", "--set=train.context_parallel=2", "--json"]
    command = [sys.executable, "-m", "benchmarks.rehearsal", "memory", "qwen3-32b", *options]
    for row in json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout):
        peak = max(row[phase] for phase in ("role move", "step", "publishing", "checkpoint"))
        assert peak <= row["trainer's budget"] <= 1.1 * peak
        assert row["weight load"] <= row["load's budget"] <= 1.1 * row["weight load"]
        assert row["lent"] == 0
