"""The random model and the batches that the GPU check uses, and a line of its result."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from sampler.engine import Engine
from sampler.rollout import Rollout
from trainer.batch import Group, Sample
from trimtab.data.memory import ModelShape

GROUP_SIZE = 8
LENGTH_SIGMA = 0.6


class Workload(NamedTuple):
    shape: ModelShape
    groups: int
    prompt_tokens: int
    sampled_tokens: int
    """The longest response that the engine samples."""
    timed_tokens: int
    """The median response in the batches that are timed. They are made up, as sampling them would take too long."""
    pass_tokens: int
    run_shape: ModelShape
    """The model of the whole run, which is smaller so that its checkpoints take no time."""


class Line(NamedTuple):
    what: str
    passed: bool | None
    """None for a figure that is only reported."""
    detail: str
    value: float | None = None


_FULL = ModelShape(28, 2048, 16, 8, 128, 6144, 151_936, tied=True, family="qwen3", fusable=True)
_TINY = ModelShape(2, 64, 4, 2, 32, 128, 256, tied=True, family="qwen3", fusable=True)
QWEN3_1_7B = Workload(_FULL, 8, 256, 256, 1200, 4096, replace(_FULL, layers=2, vocabulary=4096))
SMALL = Workload(_TINY, 2, 8, 12, 24, 128, _TINY)


def write_model(shape: ModelShape, device: str, folder: Path) -> None:
    config = Qwen3Config(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        intermediate_size=shape.intermediate,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
    )
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def sampled_groups(engine: Engine, work: Workload, rng: np.random.Generator) -> list[Group]:
    """Responses of mixed lengths, with random rewards."""
    groups = []
    for number in range(work.groups):
        prompt = rng.integers(work.shape.vocabulary, size=work.prompt_tokens).tolist()
        lengths = rng.integers(work.sampled_tokens // 2, work.sampled_tokens + 1, GROUP_SIZE).tolist()
        groups.append([Rollout(number, index, prompt, length) for index, length in enumerate(lengths)])
        for rollout in groups[-1]:
            engine.submit(rollout)
    while engine.busy:
        engine.step()
    return [[_sample(each.context, each.logprobs, each.versions[0], rng) for each in group] for group in groups]


def made_up_groups(work: Workload, rng: np.random.Generator) -> list[Group]:
    vocabulary = work.shape.vocabulary
    groups = []
    for _ in range(work.groups):
        prompt = rng.integers(vocabulary, size=work.prompt_tokens)
        drawn = rng.lognormal(0, LENGTH_SIGMA, GROUP_SIZE)
        lengths = (work.timed_tokens * drawn).clip(1, work.pass_tokens - work.prompt_tokens).astype(int)
        responses = [rng.integers(vocabulary, size=int(length)) for length in lengths]
        groups.append([_sample([*prompt, *each], [-np.log(vocabulary)] * len(each), 0, rng) for each in responses])
    return groups


def response_tokens(groups: list[Group]) -> int:
    return sum(len(sample.logprobs) for group in groups for sample in group)


def useful_flops(work: Workload, groups: list[Group]) -> float:
    """Those of one forward and one backward pass. A group's prompt counts once, and recomputed layers not at all."""
    shape = work.shape
    prompt = work.prompt_tokens
    lengths = np.array([len(sample.tokens) for group in groups for sample in group], dtype=float)
    tokens, pairs = (len(groups) * prompt**power + (lengths**power - prompt**power).sum() for power in (1, 2))
    in_layers = shape.layers * (tokens * shape.layer_parameters(1) + pairs * shape.heads * shape.head_dim)
    return 6 * (in_layers + response_tokens(groups) * shape.vocabulary * shape.hidden)


def _sample(tokens: object, logprobs: object, version: int, rng: np.random.Generator) -> Sample:
    sampled = np.array(logprobs, np.float32)
    count = len(sampled)
    versions = np.full(count, version, np.int32)
    mask = np.ones(count, np.bool_)
    return Sample(np.array(tokens, np.int32), sampled, versions, mask, rng.random())
