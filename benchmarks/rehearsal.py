"""Rehearses the GPU examples at full size, without a GPU: `python -m benchmarks.rehearsal COMMAND`.

The real trainer rank runs on `fake_gpu.py`. `memory [EXAMPLE ...]` compares its peaks with the budget, at every split
that the controller may choose. `speed` counts what a pass does, and estimates its time on an H100.
"""

import contextlib
import json
import math
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from typer import Argument, Option

from benchmarks.command_line import run_command
from benchmarks.fake_gpu import DEVICE, Meter, fake_gpu
from benchmarks.runs import EXAMPLES
from benchmarks.tables import print_table
from sampler.vllm_engine import own_copy
from trainer.batch import Batch, Group, Sample
from trainer.buckets import part_sizes, unpacked_on
from trainer.config import TrainerConfig
from trainer.noise import random_halves
from trainer.pretrained import with_adapter
from trainer.rank import TrainerRank
from trimtab.config.gpus import GPUS
from trimtab.config.job import Job, load_job
from trimtab.config.profile import load_profile
from trimtab.config.trainer_settings import lora_of, step_config
from trimtab.data.memory import ModelShape
from trimtab.preflight.layout import fit_to_machine
from trimtab.preflight.machines import named_machine
from trimtab.preflight.memory_budget import MemoryBudget, pass_tokens, with_room_used

MODELS = {  # from their published configs
    "Qwen/Qwen2.5-1.5B-Instruct": ModelShape(
        28, 1536, 12, 2, 128, 8960, 151_936, tied=True, family="qwen2", fusable=True
    ),
    "Qwen/Qwen3-8B": ModelShape(36, 4096, 32, 8, 128, 12_288, 151_936, family="qwen3", fusable=True),
    "Qwen/Qwen3-32B": ModelShape(64, 5120, 64, 8, 128, 25_600, 151_936, family="qwen3", fusable=True),
}
GPU_EXAMPLES = ("gsm8k-8gpu", "from-verl", "qwen3-8b", "qwen3-agent", "qwen3-32b")
SHORT_PROMPT_TOKENS = 8
TYPICAL_TOKENS = (512, 7680)
"""The prompt and the response that `speed` counts. A token attends to 4,096 on average, as in the shipped profiles."""
MATRIX_FLOPS = 680e12
ATTENTION_FLOPS = 330e12
BYTES_PER_S = 2.6e12
"""These three are assumed for an H100. Attention's is FlashAttention 2's, which torch ships."""

Changes = Annotated[list[str] | None, Option("--set", help="A change to each job, as KEY=VALUE.")]


class Example(NamedTuple):
    job: Job
    shape: ModelShape
    budget: MemoryBudget

    @classmethod
    def named(cls, name: str, changes: list[str], layers: int | None = None) -> "Example":
        job = load_job(EXAMPLES / name / "job.toml", ["cluster.gpu=H100", *changes])
        shape = MODELS[job.model.name]
        shape = replace(shape, layers=layers or shape.layers)
        machine = named_machine(job.cluster)
        assert job.cluster.slots
        job = with_room_used(fit_to_machine(job, machine, job.cluster.slots), shape, machine)
        return cls(job, shape, MemoryBudget(job, shape, machine))

    def model(self, config: TrainerConfig) -> Any:
        shape = self.shape
        sizes = {"hidden_size": shape.hidden, "intermediate_size": shape.intermediate, "vocab_size": shape.vocabulary}
        sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim}
        sizes |= {"num_hidden_layers": shape.layers, "tie_word_embeddings": shape.tied}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(shape.family, **sizes), dtype=torch.bfloat16)
        with mock.patch.object(torch.nn.Module, "to", lambda self, *_, **__: self):  # it fails on fake weights
            return with_adapter(model, config.lora).eval()


@contextlib.contextmanager
def trainer_of(example: Example) -> Iterator[tuple[TrainerRank, Meter]]:
    job = example.job
    config = TrainerConfig(job.model.name, DEVICE, job.model.dtype, step_config(job), lora=lora_of(job))
    config = replace(config, activation_checkpointing=job.train.activation_checkpointing, compile=job.train.compile)
    with (
        fake_gpu() as meter,
        mock.patch("trainer.rank.pretrained", example.model),
        mock.patch("trainer.reference.pretrained", example.model),
    ):
        rank = TrainerRank(config)
        try:
            yield rank, meter
        finally:
            rank.leave()


def made_up_group(prompt_tokens: int, response_tokens: int, size: int, seed: int) -> Group:
    draws = np.random.default_rng(seed)
    prompt = draws.integers(10**5, size=prompt_tokens, dtype=np.int32)
    rest = np.zeros(response_tokens, np.float32), np.zeros(response_tokens, np.int32), np.ones(response_tokens, bool)
    responses = draws.integers(10**5, size=(size, response_tokens), dtype=np.int32)
    return [Sample(np.concatenate([prompt, each]), *rest, float(index)) for index, each in enumerate(responses)]


def heaviest_batch(job: Job, ranks: int) -> Batch:
    """Its passes are full, and nearly all their tokens need logits. Gradients of both halves meet in the last one."""
    team = job.train.context_parallel
    tokens = pass_tokens(job)
    count = math.ceil(team * tokens / job.rollout.max_tokens)
    response = team * tokens // count - SHORT_PROMPT_TOKENS
    passes = dict(zip((half[0] for half in random_halves(2, job.train.seed)), (1, 2), strict=True))
    sizes = [max(2, passes[index] * count * (ranks // team)) for index in range(2)]
    groups = [made_up_group(SHORT_PROMPT_TOKENS, response, size, seed) for seed, size in enumerate(sizes)]
    return Batch(groups, 0, 1e-6, micro_batch_tokens=tokens)


def peaks_of(example: Example, splits: list[int]) -> Iterator[dict[str, float]]:
    """Go through these numbers of trainer slots by role moves, and yield each one's peaks."""
    job = example.job
    width = job.cluster.gpus_per_slot
    with trainer_of(example) as (rank, meter):
        before = 0
        for ranks in (width * trainers for trainers in splits):
            peaks: dict[str, float] = {}

            @contextlib.contextmanager
            def phase(name: str, peaks: dict[str, float] = peaks) -> Iterator[None]:
                meter.reset()
                yield
                peaks[name] = meter.peak

            with phase("role move"):
                if before:
                    rank.hand_on(ranks)
                rank.join("", 0, ranks, before)
            with phase("step"):
                rank.step(heaviest_batch(job, ranks))
            with phase("publishing"):
                deque(map(rank.gather, rank.layouts), maxlen=0)
            with phase("checkpoint"):
                rank.snapshot().detach()
                deque(rank.full_weights(torch.float32), maxlen=0)
            rank.offload()
            peaks["lent"] = meter.held
            with phase("weight load"):
                _load_weights(rank, ranks, width)
            before = ranks
            yield peaks


def _load_weights(rank: TrainerRank, ranks: int, width: int) -> None:
    """A sampler's first GPU takes a broadcast with no staging. vLLM is left out, but a worker of it takes a copy."""
    sizes = ((layout, sum(part_sizes(layout, ranks))) for layout in rank.layouts)
    buckets = ((layout, torch.empty(ranks, size, dtype=rank.dtype, device=DEVICE).unbind()) for layout, size in sizes)
    for _, weight in unpacked_on(DEVICE, buckets):
        held = own_copy(weight, DEVICE)
        held = held.clone() if width > 1 else held


def memory(
    examples: Annotated[list[str] | None, Argument()] = None,
    changes: Changes = None,
    trainers: Annotated[list[int] | None, Option(help="By default every number, from the most to the fewest.")] = None,
    layers: Annotated[int | None, Option(help="Cut the model to this many layers.")] = None,
    as_json: Annotated[bool, Option("--json")] = False,
) -> None:
    """Figures are in GB. The budget is given without what it sets aside for the sleeping engine."""
    rows = []
    for name in examples or GPU_EXAMPLES:
        example = Example.named(name, changes or [], layers)
        slots = example.job.cluster.slots or 0
        splits = trainers or list(range(slots, example.budget.min_trainers(slots) - 1, -1))
        for count, peaks in zip(splits, peaks_of(example, splits), strict=True):
            budget = example.budget.describe(count)
            peaks["trainer's budget"] = sum(budget["trainer"].values()) - budget["trainer"]["sleeping engine"]
            peaks["load's budget"] = budget["sampler"]["weight load"]
            about = {"example": name, "trainers": count, "tokens a pass": pass_tokens(example.job)}
            rows.append(about | {key: round(value / 1e9, 2) for key, value in peaks.items()})
            print(rows[-1], file=sys.stderr, flush=True)
    if as_json:
        print(json.dumps(rows))
    else:
        print_table(list(rows[0]), [list(row.values()) for row in rows])


def counted_pass(example: Example, ranks: int) -> Counter[str]:
    """What one more pass adds to a step."""
    counts = []
    with trainer_of(example) as (rank, meter):
        rank.join("", 0, ranks)
        for passes in (1, 2):
            groups = [made_up_group(*TYPICAL_TOKENS, 2, seed) for seed in range(passes * ranks // 2)]
            meter.reset()
            rank.step(Batch(groups, 0, 1e-6, measure_noise=False))
            counts.append(meter.counts.copy())
    return counts[1] - counts[0]


def speed(as_json: Annotated[bool, Option("--json")] = False) -> None:
    """A pass has one sequence. Its time leaves out the network, idle gaps and the optimizer."""
    prompt, response = TYPICAL_TOKENS
    pairs = (prompt + response) ** 2 / 2
    rows = []
    for name, ranks in (("qwen3-8b", 4), ("qwen3-32b", 16)):
        for layers, changes in (("plain", ["train.compile=false"]), ("fused", [])):
            with mock.patch("trainer.varlen.has_kernel", lambda *_, kind=layers: kind == "fused"):
                one, two = (counted_pass(Example.named(name, changes, count), ranks) for count in (1, 2))
            shape = Example.named(name, []).shape
            profile = load_profile(f"h100-{name}")
            layer = two - one
            whole = {key: one[key] + (shape.layers - 1) * layer[key] for key in ("flops", "bytes", "matrix_bytes")}
            attention = shape.layers * 4 * pairs * shape.heads * shape.head_dim  # of one forward pass
            seconds = whole["flops"] / MATRIX_FLOPS + 4.5 * attention / ATTENTION_FLOPS
            seconds += (whole["bytes"] - whole["matrix_bytes"]) / BYTES_PER_S
            in_layers = (prompt + response) * shape.layers * shape.layer_parameters(1)
            useful = 6 * (in_layers + response * shape.vocabulary * shape.hidden) + 3 * attention
            rows.append(
                {
                    "example": name,
                    "layers": layers,
                    "a layer's kernels": layer["kernels"],
                    "its GB": round(layer["bytes"] / 1e9, 1),
                    "of them outside matrix products": round((layer["bytes"] - layer["matrix_bytes"]) / 1e9, 1),
                    "tokens/s a GPU": round((prompt + response) / seconds),
                    "the profile's": round(profile.train_tokens_per_s / profile.gpus_per_slot),
                    "MFU": round(useful / seconds / GPUS["H100"].bfloat16_flops, 3),
                }
            )
    if as_json:
        print(json.dumps(rows))
    else:
        print_table(list(rows[0]), [list(row.values()) for row in rows])


if __name__ == "__main__":
    run_command(__doc__, memory, speed)
