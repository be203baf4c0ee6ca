"""Reads a verl job's config: the user's `trimtab` options, the job's sizes, and what its settings keep from moving."""

import math
from typing import Any

from pydantic import BaseModel, ConfigDict

from trimtab.config.job import LOOPBACK
from trimtab.errors import InputError

MODES = ("sync", "colocate_async", "separate_async")
FSDP = ("fsdp", "fsdp2")


class Options(BaseModel):
    """The `+trimtab.KEY=VALUE` of a command line. `Controller` documents them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    policy: str = "default"
    advise_only: bool = False
    max_learning_rate: float | None = None
    run_folder: str | None = None
    port: int | None = None
    host: str = LOOPBACK


class VerlJob:
    """The job as the user set it. Make this before anything is steered."""

    def __init__(self, config: Any, has_critic: bool) -> None:
        self.config = config
        self.actor = actor = config.actor_rollout_ref.actor
        self.rollout = rollout = config.actor_rollout_ref.rollout
        self._has_critic = has_critic
        self.mode: str = config.trainer.v1.trainer_mode
        if self.mode not in MODES:
            raise InputError(f"it knows the trainer modes {', '.join(MODES)}, and not {self.mode}")
        self.batch_groups: int = config.data.train_batch_size
        self.group_size: int = rollout.n
        self.minibatches: int = max(1, self.batch_groups // actor.ppo_mini_batch_size)
        self._is_divided_evenly = self.batch_groups % actor.ppo_mini_batch_size == 0
        self.trainers: int = config.trainer.nnodes * config.trainer.n_gpus_per_node
        self.samplers: int = rollout.nnodes * rollout.n_gpus_per_node if self.mode == "separate_async" else 0
        self.threshold: int | None = config.trainer.v1.sampler.max_off_policy_threshold
        self.batches_ahead: float = config.trainer.v1[self.mode].get("num_warmup_batches", 0)

    @property
    def is_asynchronous(self) -> bool:
        return self.mode != "sync"

    @property
    def max_staleness(self) -> int:
        """verl counts the versions that a sample spans, which is one more than its lag."""
        if not self.is_asynchronous:
            return 0
        return self.threshold - 1 if self.threshold else math.ceil(self.batches_ahead) + 1

    @property
    def data_ranks(self) -> int:
        """The ranks that get different responses."""
        fsdp = self.actor.get("fsdp_config", {})
        team = max(self.actor.get("ulysses_sequence_parallel_size", 1), fsdp.get("ulysses_sequence_parallel_size", 1))
        return self.trainers // team

    @property
    def scored_rows(self) -> int:
        """A pass that only computes log-probabilities takes a multiple of this many responses."""
        dynamic = self.rollout.log_prob_use_dynamic_bsz
        sizes = (
            self.rollout.log_prob_micro_batch_size_per_gpu,
            self.config.actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu,
        )
        return self.data_ranks * (1 if dynamic else math.lcm(*filter(None, sizes)))

    @property
    def batch_multiple(self) -> int:
        """Each update has two halves of whole groups, and each half gives every rank whole micro-batches."""
        micro_batch = 1 if self.actor.use_dynamic_bsz else self.actor.ppo_micro_batch_size_per_gpu or 1
        half = self._groups_for(self.data_ranks * micro_batch)
        scored = self._groups_for(self.scored_rows)
        if self.mode == "separate_async":  # it scores each minibatch by itself
            return self.minibatches * math.lcm(2 * half, scored)
        return math.lcm(self.minibatches * 2 * half, scored)

    @property
    def has_stale_logprobs(self) -> bool:
        """Whether a step has both roles' log-probabilities of stale samples, drawn from the whole distribution."""
        rollout = self.rollout
        correction = self.config.algorithm.get("rollout_correction") or {}
        is_whole = rollout.top_p == 1 and rollout.top_k <= 0
        has_both = rollout.calculate_log_probs and not correction.get("bypass_mode")
        return bool(self.is_asynchronous and is_whole and has_both)

    def why_not_rate(self) -> str | None:
        if self.actor.strategy not in FSDP:
            return f"it knows only verl's FSDP engines, and actor.strategy is {self.actor.strategy}"
        return None

    def why_not_batch(self) -> str | None:
        if cause := self.why_not_rate() or self._why_not_queue():
            return cause
        if self._has_critic:
            return "the critic has a batch and a rate of its own"
        if self.actor.shuffle:
            return "actor.shuffle mixes the two halves of an update, from which the noise is measured"
        if not self._is_divided_evenly:
            return "data.train_batch_size is no multiple of actor.ppo_mini_batch_size"
        if self.batch_groups % self.batch_multiple:
            return (
                "the noise is measured on two halves of an update, which each need whole micro-batches on every rank; "
                f"make data.train_batch_size a multiple of {self.batch_multiple}"
            )
        return None

    def why_not_limit(self) -> str | None:
        if not self.threshold or self.threshold < 2:
            return "that needs a trainer.v1.sampler.max_off_policy_threshold of 2 or more"
        return self._why_not_queue()

    def _why_not_queue(self) -> str | None:
        if self.config.trainer.v1.sampler.custom_sampler.path:
            return "a custom_sampler chooses the batches"
        return "skip.rollout_tq replays stored batches" if self.config.skip.rollout_tq.enable else None

    def _groups_for(self, responses: int) -> int:
        """The fewest groups whose responses are a multiple of this number."""
        return responses // math.gcd(responses, self.group_size)
