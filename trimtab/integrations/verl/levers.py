"""Changes a running verl job's batch and staleness limit.

verl counts its epochs, its end and its schedule in steps of one size. Here they are counted in prompts, so a run trains
on the same prompts in the same order, and at the same point of its schedule, whatever its batch sizes are.
"""

import math
from fractions import Fraction
from typing import Any

import torch
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from trimtab.integrations.verl.internals import group_of, outstanding_groups
from trimtab.integrations.verl.job import VerlJob


class Levers:
    def __init__(self, trainer: Any, job: VerlJob, prompts_done: int | None) -> None:
        """Make this after the trainer's `init`. Without `prompts_done`, its steps so far had the job's own size."""
        self._trainer = trainer
        self._job = job
        self._own_strategy = getattr(trainer.replay_buffer, "max_off_policy_strategy", None)
        self._limit = job.max_staleness
        self._epoch_prompts = trainer.steps_per_epoch * job.batch_groups
        steps = min(trainer.total_training_steps, trainer.steps_per_epoch * job.config.trainer.total_epochs)
        self._all_prompts = steps * job.batch_groups
        self.prompts_done = trainer.global_steps * job.batch_groups if prompts_done is None else prompts_done

    @property
    def batch_groups(self) -> int:
        return self._job.config.data.train_batch_size

    @property
    def schedule_step(self) -> float:
        """verl's scheduler steps once for each call of `update_actor`, which `separate_async` makes several a step."""
        trainer = self._trainer
        calls = self.prompts_done * trainer.parameter_sync_step + trainer.local_trigger_step * self.batch_groups
        return calls / self._job.batch_groups

    def set_batch(self, groups: int) -> None:
        """Call this between two steps, before verl counts the next. A step keeps its number of updates."""
        trainer = self._trainer
        job = self._job
        if groups != self.batch_groups:
            job.config.data.train_batch_size = groups
            job.actor.ppo_mini_batch_size = groups // job.minibatches
            trainer.replay_buffer.train_batch_size = groups
        steps = trainer.global_steps
        trainer.total_training_steps = steps + max(0, math.ceil((self._all_prompts - self.prompts_done) / groups))
        if steps:  # verl's epoch is its steps divided by this
            trainer.steps_per_epoch = Fraction(steps * self._epoch_prompts, self.prompts_done)

    def set_limit(self, limit: int) -> None:
        """Below the job's own limit a late group is waited for, because dropping it would favour short responses."""
        buffer = self._trainer.replay_buffer
        buffer.max_off_policy_threshold = limit + 1
        buffer.max_off_policy_strategy = "wait" if limit < self._job.max_staleness else self._own_strategy
        self._limit = limit

    def prompts_to_send(self) -> int:
        """An asynchronous job stays as many batches ahead as the user set and the limit allows, at the present size."""
        ahead = min(self._job.batches_ahead, self._limit)
        return max(0, math.floor((1 + ahead) * self.batch_groups) - outstanding_groups())

    def order_in_halves(self, batch: Any) -> int:
        """Put whole groups into each half of each update, and balance each half's tokens among the ranks.

        verl balances the whole batch, which spreads a group over both halves, and they would then agree too well.
        Returns the groups of one update, or 0 if the batch can't be divided so.
        """
        job = self._job
        ranks = job.data_ranks
        groups = job.actor.ppo_mini_batch_size
        half = groups * job.group_size // 2
        if len(batch) % (2 * half) or any(tag.get("is_padding") for tag in batch.tags):
            return 0
        rows = sorted(range(len(batch)), key=lambda row: group_of(batch.keys[row]))  # a group's key is random
        work = calculate_workload(torch.tensor([batch.tags[row]["seq_len"] for row in rows])).tolist()
        of_ranks: list[list[int]] = [[] for _ in range(ranks)]
        for start in range(0, len(rows), half):
            shares = get_seqlen_balanced_partitions(work[start : start + half], k_partitions=ranks, equal_size=True)
            for own, share in zip(of_ranks, shares, strict=True):
                own += (rows[start + place] for place in share)
        batch.reorder([row for own in of_ranks for row in own])
        return groups
