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
            tokens=max(job.train.micro_batch_tokens, self._longest),
            compute_bytes=2 if job.model.dtype == "bfloat16" else 4,
            checkpointing=bool(job.train.activation_checkpointing),
            lora_rank=job.model.lora_rank,
            on_gpu=machine.on_cuda,
            reference=job.algorithm.kl_coef > 0,
        )

    def min_trainers(self, slots: int) -> int:
        """Return the fewest slots that the trainer fits on. If either role can't fit, raise and name the remedies."""
        self._check_heads()
        if not self._machine.on_cuda:
            return 1
        self._check_sampler()
        fewest = self._fewest(self._training, self._job.train.offload)
        asked = self._job.start.trainers
        available = min(slots, asked or slots)
        if fewest > available:
            given = f"start.trainers is {asked}" if asked and fewest <= slots else f"there are {slots}"
            needs = f"needs {fewest} slots" if math.isfinite(fewest) else "fits on no number of slots"
            remedies = "; or ".join(self._remedies(fewest, slots, available))
            raise InputError(f"the trainer {needs} of {self._gpus()}, and {given}. To fit: {remedies}")
        return int(fewest)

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
        halved = self._longest - self._job.rollout.max_tokens // 2
        changes = {
            "set train.offload = true": (training, True),
            "set train.activation_checkpointing = true": (replace(training, checkpointing=True), offload),
            f"lower train.micro_batch_tokens to {self._longest}": (replace(training, tokens=self._longest), offload),
            "set algorithm.kl_coef = 0": (replace(training, reference=False), offload),
            "halve rollout.max_tokens": (replace(training, tokens=halved), offload),
            f"set model.lora_rank = {TRIED_LORA_RANK}": (replace(training, lora_rank=TRIED_LORA_RANK), offload),
        }
        more = f"raise start.trainers to {fewest}" if fewest <= slots else f"use {fewest} slots or more"
        remedies = [more] if math.isfinite(fewest) else []
        remedies += [remedy for remedy, changed in changes.items() if self._fewest(*changed) <= available]
        return remedies or ["use larger GPUs, or much shorter sequences"]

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

    def _check_heads(self) -> None:
        heads = self._shape.heads
        kv_heads = self._shape.kv_heads
        width = self._width
        if heads % width or (kv_heads % width and width % kv_heads):
            raise InputError(
                f"cluster.gpus_per_slot is {width}, but the model's {heads} heads and {kv_heads} KV heads "
                "can't be shared out evenly among that many"
            )

    def _gpus(self) -> str:
        return f"{self._width} x {self._machine.device_bytes / 1e9:.0f} GB"
