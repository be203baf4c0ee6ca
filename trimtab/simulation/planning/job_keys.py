"""What `plan` does with each key of a job. A test holds that every key is in exactly one of these three lists."""

from typing import Any

from trimtab.config.job import Job


def _keys(**sections: str) -> frozenset[str]:
    return frozenset(f"{section}.{key}" for section, keys in sections.items() for key in keys.split())


COUNTED = _keys(
    model="name revision chat_template dtype lora_rank adapter",
    data="path subset split mix prompt_column prompt_format system_prompt max_prompt_tokens apply_chat_template "
    "chat_template_kwargs",
    eval="path subset split sets every_steps max_prompts samples overlap",
    reward="workers",
    algorithm="preset equal_rewards kl_coef",
    rollout="engine group_size max_tokens max_concurrency gpu_memory_share",
    train="steps max_groups max_time_s micro_batch_tokens activation_checkpointing offload staleness_ceiling "
    "epochs minibatches reuse context_parallel",
    start="trainers colocated batch_groups max_staleness concurrency",
    cluster="slots gpus_per_slot gpu min_trainers profile",
)
"""These enter the predicted times, or decide which layouts fit."""

UNPREDICTED = _keys(
    data="skip_equal_prompts",
    reward="function functions on_workers",
    algorithm="loss ratio ratio_against clip_low clip_high dual_clip overlong",
    rollout="temperature stop",
    train="target_reward trust_region max_importance_weight compile noise_every_steps checkpoint_every_steps "
    "checkpoint_every_s keep_model_every_steps stop_after_plateau_steps",
    cluster="weight_sync",
)
"""These change a run's time by an amount that only a run can show. A note names those that the job sets."""

IRRELEVANT = _keys(
    model="lora_alpha merge_lora",
    data="answer_column shuffle keep_unanswered",
    eval="temperature top_p top_k pass_reward",
    reward="timeout_s max_failed_share weights",
    algorithm="advantage aggregation overlong_tokens overlong_penalty kl_weighted",
    rollout="cpu_kv_cache_gb",
    train="target_window_groups learning_rate max_learning_rate weight_decay max_grad_norm keep_checkpoints seed "
    "warmup_steps warmup_ratio schedule final_rate_share adam_betas adam_epsilon keep_best",
    start="episodes",
    cluster="address device cpu_share timeout_s hang_timeout_s max_recoveries",
    monitor="line_every_s rollouts_mb port host tensorboard wandb",
)
"""These change neither the time nor the memory of a step on GPUs. A job with an `[environment]` isn't planned."""


def unpredicted_keys(job: Job) -> list[str]:
    """Those of `UNPREDICTED` that differ from their defaults, by the job's own word or by its preset's."""
    own = _values(job)
    usual = _values(Job(model=job.model, data=type(job.data)(path="data")))
    return sorted(key for key in UNPREDICTED if own[key] != usual[key])


def _values(job: Job) -> dict[str, Any]:
    sections = job.model_dump(exclude={"format_version", "environment"})
    sections["algorithm"] = job.algorithm.resolved().model_dump()
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
