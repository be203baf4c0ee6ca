"""Turns a scored group into the trainer's samples: penalises or masks long responses, and gives the advantages."""

from statistics import fmean

from trainer.advantages import ADVANTAGES
from trimtab.config.algorithm import OVERLONG_SHARE
from trimtab.config.job import Job
from trimtab.episodes.rewards.pool import Scorer
from trimtab.live.group_store import StoredGroup


class Credit:
    def __init__(self, job: Job, pool: Scorer) -> None:
        self._algorithm = job.algorithm.resolved()
        self._max_tokens = job.rollout.max_tokens
        self._pool = pool
        self._needs_every_group = job.algorithm.needs_every_group

    async def give(self, group: StoredGroup, rewards: list[float]) -> None:
        """Set the group's samples. Their `reward` stays the task's own, so that a penalty doesn't hide its progress."""
        algorithm = self._algorithm
        lengths = [each.longest_tokens for each in group.played] or [len(each.tokens) for each in group.finished]
        shaped = rewards
        if algorithm.overlong == "penalize":
            penalties = [self._penalty(length) for length in lengths]
            shaped = [reward - penalty for reward, penalty in zip(rewards, penalties, strict=True)]
            group.metrics["overlong_penalty"] = fmean(penalties)
        built_in = ADVANTAGES.get(algorithm.advantage or "")
        advantages = built_in(shaped) if built_in else await self._pool.advantages(shaped, lengths)
        group.replaced = algorithm.equal_rewards == "replace" and len(set(rewards)) == 1
        if algorithm.overlong == "mask":
            for rollout in group.finished:
                if rollout.cut_off:
                    rollout.loss_mask = bytearray(len(rollout.tokens))
        group.set_rewards(rewards, advantages, self._needs_every_group)

    def _penalty(self, length: int) -> float:
        ramp = self._algorithm.overlong_tokens or max(1, round(OVERLONG_SHARE * self._max_tokens))
        share = (length - (self._max_tokens - ramp)) / ramp  # only an agent's can pass 1
        return (self._algorithm.overlong_penalty or 0.0) * min(max(share, 0.0), 1.0)
