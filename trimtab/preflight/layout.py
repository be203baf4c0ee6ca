"""Fills in what a job leaves to the machine, and refuses a layout that can't work."""

import importlib.util
import math
import os

from trimtab.config.job import Job
from trimtab.data.model_files import ModelInfo
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports
from trimtab.preflight.machines import Machine
from trimtab.preflight.memory_budget import shares_heads

CPU_MICRO_BATCH_TOKENS = 2048
"""A CPU is no faster with larger passes, and their activations are most of a run's memory."""


def count_slots(job: Job, machine: Machine) -> int:
    """Return the number of slots. On a cluster that may still grow, it is the most that the run could have."""
    cluster = job.cluster
    present = machine.devices // cluster.gpus_per_slot
    if cluster.address:
        return cluster.slots or present
    if not machine.on_cuda:
        usual = min(max(present, 2), 4)
        return cluster.slots or max(usual, (job.start.trainers or 0) + 1)
    slots = cluster.slots or present
    if not 0 < slots <= present:
        wanted = max(slots, 1) * cluster.gpus_per_slot
        raise InputError(f"the job needs {wanted} GPUs (cluster.slots), but this machine has {machine.devices}")
    return slots


def fit_to_machine(job: Job, machine: Machine, slots: int) -> Job:
    """Return the job with every `auto` resolved. On a joined cluster `slots` may stay unset, so that it can grow."""
    cluster = job.cluster
    recompute = job.train.activation_checkpointing
    on_cuda = machine.on_cuda
    if on_cuda and cluster.cpu_share is not None:
        raise InputError('cluster.cpu_share is for CPU slots; remove it, or set cluster.device = "cpu"')
    threads = slots * cluster.gpus_per_slot
    if job.train.context_parallel > threads:
        raise InputError(
            f"train.context_parallel is {job.train.context_parallel}, but the run has only {threads} ranks"
        )
    shared_cores = not on_cuda and not cluster.address and threads > machine.devices
    native = "bfloat16" if machine.has_bfloat16 else "float32"
    chosen = on_cuda or "micro_batch_tokens" in job.train.model_fields_set
    tokens = {} if chosen else {"micro_batch_tokens": CPU_MICRO_BATCH_TOKENS}
    sync = "broadcast" if on_cuda else "object_store"
    reward_processes = min(max(len(os.sched_getaffinity(0)) // 4, 1), 16)
    return job.updated(
        model={"dtype": native if job.model.dtype == "auto" else job.model.dtype},
        reward={"workers": job.reward.workers or reward_processes},
        rollout={"engine": _engine(job, machine)},
        train={"activation_checkpointing": on_cuda if recompute is None else recompute, **tokens},
        cluster={
            "device": "cuda" if on_cuda else "cpu",
            "slots": cluster.slots if cluster.address else slots,
            "min_trainers": max(cluster.min_trainers, math.ceil(job.train.context_parallel / cluster.gpus_per_slot)),
            "cpu_share": cluster.cpu_share or (0.8 * machine.devices / threads if shared_cores else None),
            "weight_sync": sync if cluster.weight_sync == "auto" else cluster.weight_sync,
        },
    )


def fit_to_model(job: Job, model: ModelInfo) -> Job:
    """Return the job with no prompt so long that its response would pass the model's last position."""
    _check_team(job.train.context_parallel, model)
    if model.max_positions is None:
        return job
    room = model.max_positions - job.rollout.max_tokens
    if room < 1:
        raise InputError(
            f"rollout.max_tokens is {job.rollout.max_tokens}, which leaves no room for a prompt "
            f"in the model's {model.max_positions} positions"
        )
    return job.updated(data={"max_prompt_tokens": min(job.data.max_prompt_tokens, room)})


def layout_warnings(job: Job, model: ModelInfo) -> list[str]:
    team, width = job.train.context_parallel, job.cluster.gpus_per_slot
    warnings = []
    if width % team:
        warnings.append(
            f"train.context_parallel ({team}) doesn't divide cluster.gpus_per_slot ({width}), so at some splits up to "
            f"{team - math.gcd(team, width)} of the trainer's ranks will be left without work."
        )
    is_recurrent = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    if is_recurrent and job.cluster.device == "cuda" and not importlib.util.find_spec("fla"):
        warnings.append("Without the package flash-linear-attention, this model's linear attention trains very slowly.")
    return warnings


def _check_team(team: int, model: ModelInfo) -> None:
    if team == 1:
        return
    with heavy_imports():
        from trainer.tree_attention import would_take_trees

    if not would_take_trees(model.whole_config):
        raise InputError(
            "train.context_parallel needs plain causal attention in every layer, and this model has sliding windows, "
            "recurrent layers, ALiBi or a vision tower"
        )
    heads = model.config.num_attention_heads
    kv_heads = getattr(model.config, "num_key_value_heads", None) or heads
    if not shares_heads(heads, kv_heads, team):
        sizes = ", ".join(str(size) for size in range(1, heads + 1) if shares_heads(heads, kv_heads, size))
        raise InputError(
            f"train.context_parallel is {team}, but the model's {heads} heads and {kv_heads} KV heads can't be shared "
            f"out evenly among that many; choose from {sizes}"
        )


def _engine(job: Job, machine: Machine) -> str:
    asked = job.rollout.engine
    width = job.cluster.gpus_per_slot
    problem = 'rollout.engine is "torch"' if asked == "torch" else machine.why_not_vllm
    if problem and width > 1:
        raise InputError(f"cluster.gpus_per_slot is {width}, which only vLLM can use, but {problem}")
    if problem and asked == "vllm":
        raise InputError(f'rollout.engine is "vllm", but {problem}')
    return "torch" if problem else "vllm"
