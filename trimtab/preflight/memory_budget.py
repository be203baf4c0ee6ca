"""Predicts the memory that each role needs, and refuses a layout that can't fit. `run` and `plan` share it."""

import math
from dataclasses import replace
from typing import Any

from trimtab.config.job import Job
from trimtab.data.memory import WEIGHT_BYTES, ModelShape, Training, fewest_ranks, sampler_budget, trainer_budget
from trimtab.errors import InputError
from trimtab.preflight.machines import Machine

TRIED_LORA_RANK = 16
WIDTHS = (1, 2, 4, 8)
TEAMS = (2, 4, 8, 16, 32)
TRIED_PASS_TOKENS = range(16384, 4096, -1024)
"""Beyond this, a pass hides its fixed costs anyway, and the ranks' last passes grow more uneven."""
IDLE_RANK_BYTES = 1e9
"""The CUDA context of the trainer rank that waits on a sampler's GPU."""


class MemoryBudget:
    """The job must have been through `fit_to_machine`."""

    def __init__(self, job: Job, shape: ModelShape, machine: Machine) -> None:
        self._job = job
        self._shape = shape
        self._machine = machine
        self._width = job.cluster.gpus_per_slot
        self._longest = job.data.max_prompt_tokens + job.rollout.max_tokens
        self._engine_bytes = job.rollout.gpu_memory_share * machine.device_bytes
        self._training = Training(
            tokens=pass_tokens(job),
            team=job.train.context_parallel,
            compute_bytes=2 if job.model.dtype == "bfloat16" else 4,
            checkpointing=bool(job.train.activation_checkpointing),
            lora_rank=job.model.lora_rank,
            on_gpu=machine.on_cuda,
            reference=job.algorithm.kl_coef > 0,
            fused=shape.fusable and (machine.on_cuda if job.train.compile is None else job.train.compile),
        )

    def min_trainers(self, slots: int) -> int:
        """Return the fewest slots that the trainer fits on. If either role can't fit, raise and name the remedies."""
        self._check_heads()
        if not self._machine.on_cuda:
            return 1
        self._check_sampler()
        fewest = self.fewest_slots()
        asked = self._job.start.trainers
        available = min(slots, asked or slots)
        if fewest > available:
            given = f"start.trainers is {asked}" if asked and fewest <= slots else f"there are {slots}"
            needs = f"needs {fewest} slots" if math.isfinite(fewest) else "fits on no number of slots"
            remedies = "; or ".join(self._remedies(fewest, slots, available))
            raise InputError(f"the trainer {needs} of {self._gpus()}, and {given}. To fit: {remedies}")
        return int(fewest)

    def fewest_slots(self) -> float:
        """It is infinite if the trainer fits on no number of them."""
        return self._fewest(self._training, self._job.train.offload)

    def describe(self, trainers: int) -> dict[str, Any]:
        sampler = sampler_budget(self._shape, self._engine_bytes, self._width, self._training.compute_bytes)
        if not self._machine.on_cuda:
            sampler = {"weights": sampler["weights"], "KV cache": self._job.rollout.cpu_kv_cache_gb * 2**30}
        return {
            "device_bytes": self._machine.device_bytes if self._machine.on_cuda else None,
            "min_trainers": self._job.cluster.min_trainers,
            "trainers": trainers,
            "trainer": trainer_budget(self._shape, self._training, trainers * self._width),
            "sampler": sampler,
        }

    def kv_capacity_tokens(self, width: int | None = None) -> int:
        """Return the tokens that a sampler's cache holds on GPUs, at the job's own width unless another is given."""
        width = width or self._width
        size = self._training.compute_bytes
        cache_bytes = width * sampler_budget(self._shape, self._engine_bytes, width, size)["KV cache"]
        return max(0, int(cache_bytes / (self._shape.kv_bytes_per_token * size / WEIGHT_BYTES)))

    def _fewest(self, training: Training, offload: bool) -> float:
        ranks = fewest_ranks(self._shape, training, self._machine.device_bytes, 0 if offload else self._engine_bytes)
        return math.ceil(ranks / self._width) if ranks else math.inf

    def _remedies(self, fewest: float, slots: int, available: int) -> list[str]:
        training = self._training
        offload = self._job.train.offload
        shortest = math.ceil(self._longest / training.team)
        halved = shortest - self._job.rollout.max_tokens // 2 // training.team
        changes = {
            "set train.offload = true": (training, True),
            "set train.activation_checkpointing = true": (replace(training, checkpointing=True), offload),
            f"lower train.micro_batch_tokens to {shortest}": (replace(training, tokens=shortest), offload),
            "set algorithm.kl_coef = 0": (replace(training, reference=False), offload),
            "halve rollout.max_tokens": (replace(training, tokens=halved), offload),
            f"set model.lora_rank = {TRIED_LORA_RANK}": (replace(training, lora_rank=TRIED_LORA_RANK), offload),
        }
        more = f"raise start.trainers to {fewest}" if fewest <= slots else f"use {fewest} slots or more"
        remedies = [more] if math.isfinite(fewest) else []
        remedies += self._sharing_remedy(available)
        remedies += [remedy for remedy, changed in changes.items() if self._fewest(*changed) <= available]
        return remedies or ["use larger GPUs, or much shorter sequences"]

    def _sharing_remedy(self, available: int) -> list[str]:
        """The smallest team that makes the job fit, in slots of a width that leaves no rank over."""
        job = self._job
        for team in TEAMS:
            if team > job.train.context_parallel and shares_heads(self._shape.heads, self._shape.kv_heads, team):
                shared = MemoryBudget(job.updated(train={"context_parallel": team}), self._shape, self._machine)
                if shared.fewest_slots() <= available:
                    wider = f", best with cluster.gpus_per_slot = {team}" if self._width < team <= max(WIDTHS) else ""
                    return [f"set train.context_parallel = {team}{wider}"]
        return []

    def _check_sampler(self) -> None:
        size = self._training.compute_bytes
        share = self._job.rollout.gpu_memory_share

        def fits(width: int) -> bool:
            return self.kv_capacity_tokens(width) >= self._longest

        if not fits(self._width):
            wider = next((f"set cluster.gpus_per_slot = {width}" for width in WIDTHS if fits(width)), "use larger GPUs")
            raise InputError(
                f"a sampler's {size * self._shape.parameters / 1e9:.0f} GB of weights and one sequence's cache don't "
                f"fit in rollout.gpu_memory_share ({share}) of {self._gpus()}. To fit: {wider}"
            )
        load = sampler_budget(self._shape, self._engine_bytes, self._width, size)["weight load"]
        highest = 1 - (load + IDLE_RANK_BYTES) / self._machine.device_bytes
        if share > highest:
            raise InputError(
                f"a weight load needs {load / 1e9:.1f} GB beside rollout.gpu_memory_share ({share}) of {self._gpus()}. "
                f"To fit: lower that to {math.floor(100 * highest) / 100}"
            )

    def _check_heads(self) -> None:
        heads = self._shape.heads
        kv_heads = self._shape.kv_heads
        width = self._width
        if not shares_heads(heads, kv_heads, width):
            raise InputError(
                f"cluster.gpus_per_slot is {width}, but the model's {heads} heads and {kv_heads} KV heads "
                "can't be shared out evenly among that many"
            )

    def _gpus(self) -> str:
        return f"{self._width} x {self._machine.device_bytes / 1e9:.0f} GB"


def shares_heads(heads: int, kv_heads: int, ways: int) -> bool:
    """Whether so many GPUs can each take as many heads. KV heads are repeated if there are too few."""
    return heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)


def pass_tokens(job: Job) -> int:
    """The most tokens that one rank has in a pass. The longest sequence gets a pass whatever the budget."""
    longest = job.data.max_prompt_tokens + job.rollout.max_tokens
    return max(job.train.micro_batch_tokens, math.ceil(longest / job.train.context_parallel))


def with_room_used(job: Job, shape: ModelShape, machine: Machine) -> Job:
    """On GPUs, give a job that doesn't set `micro_batch_tokens` the largest passes that need no more trainer slots."""
    if not machine.on_cuda or "micro_batch_tokens" in job.train.model_fields_set:
        return job
    slots = max(MemoryBudget(job, shape, machine).fewest_slots(), job.cluster.min_trainers)
    larger = (job.updated(train={"micro_batch_tokens": tokens}) for tokens in TRIED_PASS_TOKENS)
    return next((each for each in larger if MemoryBudget(each, shape, machine).fewest_slots() <= slots < math.inf), job)
