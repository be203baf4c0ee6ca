"""Decides when a live run ends, and gathers the fields that only a live step's record has."""

import math
from collections import deque
from statistics import fmean
from typing import Any

from controller.observation import Observation
from trainer.batch import StepResult
from trimtab.config.job import Job
from trimtab.live.checkpoints.progress import Progress, Rewards
from trimtab.live.group_store import StoredGroup
from trimtab.live.schedule import schedule_scale


class LiveStopRule:
    """Ends the run at the first of the job's limits on steps, groups and time, or at its target reward."""

    def __init__(self, job: Job, start: Progress) -> None:
        self.notes: dict[str, Any] = {}
        """Fields to add to the next step's record."""
        self.equal_rewards = dict(start.rewards.equal)
        """The latest reward of each row that the run may skip."""
        self._settings, self._skips_equal = job.train, job.data.skip_equal_prompts
        self._trained = start.closed.get("trained", 0)
        self._last_rewards = deque(start.rewards.last, maxlen=job.train.target_window_groups)
        self._check(start.step, start.time_s)

    def trained(self, groups: list[StoredGroup], result: StepResult) -> None:
        rewards = [fmean(sample.reward for sample in group.samples) for group in groups]
        self._trained += len(groups)
        self._last_rewards += rewards
        for group, reward in zip(groups, rewards, strict=True):
            self.equal_rewards.pop(group.row, None)
            if self._skips_equal and group.is_equal:
                self.equal_rewards[group.row] = reward
        names = {name: None for group in groups for name in group.metrics}
        self.notes |= {
            "reward_mean": fmean(rewards),
            "rewards": {name: fmean(each.metrics[name] for each in groups if name in each.metrics) for name in names},
            "loss_metrics": {name: mean for name, mean in result.loss_metrics.items() if math.isfinite(mean)},
            "grad_norm": result.grad_norm,
            "updated": result.updated,
            "logprob_gap": result.logprob_gap,
            "prompt_ids": [group.row for group in groups],
        }

    def account(self, observation: Observation) -> dict[str, Any]:
        self._check(observation.step, observation.time_s)
        record, self.notes = self.notes, {}
        return record

    def _check(self, step: int, time_s: float) -> None:
        settings, recent, self.time_s = self._settings, self._last_rewards, time_s
        budgets = ((step, settings.steps), (self._trained, settings.max_groups), (time_s, settings.max_time_s))
        self.share = max((spent / budget for spent, budget in budgets if budget), default=None)
        self.schedule_scale = schedule_scale(settings, step, self.share)
        target = settings.target_reward
        on_target = target is not None and len(recent) == recent.maxlen and fmean(recent) >= target
        self.reached = on_target or (self.share or 0) >= 1

    def rewards(self) -> Rewards:
        return Rewards(last=tuple(self._last_rewards), equal=tuple(self.equal_rewards.items()))
