"""The slots that a job could run on: their speeds, and what fits in them by the account that `--dry-run` uses."""

import math
from pathlib import Path
from typing import NamedTuple

from trimtab.config.gpus import GPUS
from trimtab.config.job import Job
from trimtab.config.profile import Profile, load_profile
from trimtab.config.settings import validated
from trimtab.data.model_files import ModelInfo
from trimtab.errors import InputError
from trimtab.preflight.layout import fit_to_machine
from trimtab.preflight.machines import Machine
from trimtab.preflight.memory_budget import MemoryBudget, with_room_used
from trimtab.simulation.first_principles import ModelOnGpu, derive_profile, with_lora, with_overlap, with_passes
from trimtab.simulation.widths import LAYER_MS, WIDTHS, widened, widths_of

USUAL_GPU = "H100"


class Slot(NamedTuple):
    profile: Profile
    budget: MemoryBudget | None
    """None if the model's shape or the GPU's memory is unknown."""


def slots_of(job: Job, model: ModelInfo, gpus: int, notes: list[str]) -> dict[int, Slot]:
    """A slot of each width at which the job fits on so many GPUs, narrowest first. It refuses a job that fits none."""
    measured = load_profile(job.cluster.profile) if job.cluster.profile else None
    if not (measured or model.shape):
        raise InputError(f"the speed of {job.model.name} can't be predicted; set cluster.profile, from `trimtab bench`")
    if measured:
        widths = widths_of(measured)
        notes.append(f"speeds are from the profile {Path(job.cluster.profile or '').name}, whatever cluster.gpu says")
    else:
        widths = [job.cluster.gpus_per_slot, *(width for width in WIDTHS if width > job.cluster.gpus_per_slot)]
    budgets = _budgets(job, model, _gpu_bytes(job, measured), gpus, widths)
    profile = _for_the_recipe(measured or _derived(job, model, min(budgets), notes), job, notes)
    profile = profile.with_updates(job.train.updates)
    slots = {}
    for width in widths_of(profile):
        if width in budgets:
            slots[width] = _slot(widened(profile, width), budgets[width], job, gpus)
    if min(slots) != job.cluster.gpus_per_slot:
        notes.append(
            f"cluster.gpus_per_slot is taken to be at least {min(slots)}, which the model or its profile needs"
        )
    if not any(budgets.values()):
        notes.append("memory isn't checked, as the model's shape or the GPU (cluster.gpu) is unknown")
    return slots


def _gpu_bytes(job: Job, measured: Profile | None) -> float | None:
    if job.cluster.gpu or not measured:
        return GPUS[job.cluster.gpu or USUAL_GPU].memory_bytes
    return 1e9 * measured.memory.gpu_gb if measured.memory else None


def _budgets(
    job: Job, model: ModelInfo, gpu_bytes: float | None, gpus: int, widths: list[int]
) -> dict[int, MemoryBudget | None]:
    """The job's memory at each width that `--dry-run` would accept. If there is none, it raises the first cause."""
    machine = Machine(on_cuda=True, devices=gpus, device_bytes=gpu_bytes or 0, has_bfloat16=True, why_not_vllm=None)
    budgets: dict[int, MemoryBudget | None] = {}
    refusals = []
    for width in widths:
        laid_out = job.updated(cluster={"gpus_per_slot": width, "cpu_share": None}, start={"trainers": None})
        try:
            fitted = fit_to_machine(laid_out, machine, gpus // width)
            budget = None
            if model.shape and gpu_bytes:
                fitted = with_room_used(fitted, model.shape, machine)
                budget = MemoryBudget(fitted, model.shape, machine)
            fewest = budget.min_trainers(gpus // width) if budget else 1
            fitted.updated(cluster={"min_trainers": max(fewest, job.cluster.min_trainers)}).limits(gpus // width)
            budgets[width] = budget
        except InputError as refusal:
            refusals.append(refusal)
    if not budgets:
        raise InputError(f"the job doesn't fit on {gpus} GPUs: {refusals[0]}")
    return budgets


def _derived(job: Job, model: ModelInfo, width: int, notes: list[str]) -> Profile:
    assert model.shape
    gpu = job.cluster.gpu or USUAL_GPU
    wanted = {"model": job.model.name, "gpu": gpu, "gpus_per_slot": width}
    profile = derive_profile(validated(ModelOnGpu, wanted, "the job"), Path())
    base_ms = max(profile.decode.base_ms, LAYER_MS * model.shape.layers)  # small weights are read faster than that
    notes.append(f"speeds are assumed from the data sheet of the {gpu} (cluster.gpu); `trimtab bench` measures them")
    if job.model.dtype == "float32" or job.rollout.engine == "torch":
        notes.append("those speeds are vLLM's in bfloat16, so this job's engine or dtype will be slower")
    return profile.model_copy(update={"decode": profile.decode.model_copy(update={"base_ms": base_ms})})


def _for_the_recipe(profile: Profile, job: Job, notes: list[str]) -> Profile:
    """Scales the costs of training. A profile without `[memory]` doesn't say what it timed, so it stays as it is."""
    if not profile.memory:
        return profile
    if job.model.lora_rank and not profile.memory.lora_rank:
        profile = with_lora(profile, job.model.lora_rank)
        notes.append("what LoRA saves in training and in weight sync is assumed")
    scaled = with_passes(profile, job.train.activation_checkpointing is not False, job.algorithm.kl_coef > 0)
    if scaled.train_tokens_per_s != profile.train_tokens_per_s:
        notes.append("a KL term and activation checkpointing are each taken to cost one more forward pass")
    return scaled


def _slot(profile: Profile, budget: MemoryBudget | None, job: Job, gpus: int) -> Slot:
    fewest = profile.min_trainers
    capacity = profile.kv_capacity_tokens
    if budget:
        fewest = budget.min_trainers(gpus // profile.gpus_per_slot)
        capacity = budget.kv_capacity_tokens()
    for_a_team = math.ceil(job.train.context_parallel / profile.gpus_per_slot)
    fitting = {"min_trainers": max(fewest, job.cluster.min_trainers, for_a_team), "kv_capacity_tokens": capacity}
    profile = profile.model_copy(update=fitting)
    return Slot(profile if job.cluster.profile else with_overlap(profile), budget)
