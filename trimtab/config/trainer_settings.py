"""Translates a job's recipe into the trainer's terms. Unlike the workers' configs, these need no checked job."""

from typing import Any

from trainer.config import Lora, LossConfig, StepConfig
from trimtab.config.algorithm import LOSSES
from trimtab.config.job import Job
from trimtab.config.user_code.loading import NamedFunction

SHARED_KEYS = {"ratio", "ratio_against", "clip_low", "clip_high", "dual_clip", "aggregation", "kl_coef", "kl_weighted"}


def loss_config(job: Job) -> LossConfig:
    algorithm = job.algorithm.resolved()
    train = job.train
    function = algorithm.loss if algorithm.loss in LOSSES else NamedFunction(str(algorithm.loss))
    values: dict[str, Any] = algorithm.model_dump(include=SHARED_KEYS) | {"function": function}
    return LossConfig(train.max_importance_weight, train.trust_region, max_tokens=job.rollout.max_tokens, **values)


def lora_of(job: Job) -> Lora | None:
    rank = job.model.lora_rank
    return Lora(rank, job.model.lora_alpha or 2 * rank, job.model.adapter) if rank else None


def step_config(job: Job) -> StepConfig:
    train = job.train
    return StepConfig(
        temperature=job.rollout.temperature,
        micro_batch_tokens=train.micro_batch_tokens,
        loss=loss_config(job),
        seed=train.seed,
        adam_betas=(train.adam_betas[0], train.adam_betas[1]),
        adam_epsilon=train.adam_epsilon,
        context_parallel=train.context_parallel,
    )
