"""Translates a job into the settings of an engine and of a trainer rank."""

from sampler.engine import EngineConfig
from trainer.config import TrainerConfig
from trimtab.config.job import Job
from trimtab.config.trainer_settings import lora_of, step_config
from trimtab.preflight.checks import CheckedJob

THREADED_PARAMETERS = 30e6
"""A smaller model's operations are too short for a second thread to help."""


def most_threads(checked: CheckedJob) -> int:
    """A CPU slot may use the cores of the run's other slots while they are idle, unless slots are held to a share."""
    cluster = checked.job.cluster
    shape = checked.model.shape
    own_cores = not (checked.machine.on_cuda or cluster.cpu_share or cluster.address)
    return checked.limits.slots if own_cores and shape and shape.parameters >= THREADED_PARAMETERS else 1


def engine_config(checked: CheckedJob, weights: str, serial: int) -> EngineConfig:
    """`serial` is different for every engine that a run starts, so that none repeats another's random draws."""
    job = checked.job
    return EngineConfig(
        model=weights,
        device=job.cluster.device,
        dtype=job.model.dtype,
        temperature=job.rollout.temperature,
        stop_tokens=(checked.rules or checked.model).stop_tokens,
        max_context_tokens=_context_tokens(job),
        max_concurrency=job.rollout.max_concurrency,
        seed=(job.train.seed * 10_007 + serial) % 2**31,
        gpu_memory_share=job.rollout.gpu_memory_share,
        cpu_kv_cache_gb=job.rollout.cpu_kv_cache_gb,
        stop_strings=tuple(job.rollout.stop or ()),
        devices=job.cluster.gpus_per_slot,
        overrides=checked.model.overrides(_context_tokens(job)),
    )


def trainer_config(checked: CheckedJob, weights: str) -> TrainerConfig:
    job = checked.job
    train = checked.job.train
    return TrainerConfig(
        model=weights,
        device=job.cluster.device,
        dtype=job.model.dtype,
        step=step_config(job),
        max_grad_norm=train.max_grad_norm,
        weight_decay=train.weight_decay,
        timeout_s=job.cluster.timeout_s,
        activation_checkpointing=bool(train.activation_checkpointing),
        lora=lora_of(job),
        compile=train.compile,
        overrides=checked.model.overrides(_context_tokens(job)),
    )


def _context_tokens(job: Job) -> int:
    return job.data.max_prompt_tokens + job.rollout.max_tokens
