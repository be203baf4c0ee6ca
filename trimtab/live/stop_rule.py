"""When a live run ends, and what only a live step can record."""

from collections import deque
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from controller.observation import Observation
from trainer.batch import StepResult
from trimtab.job import Train
from trimtab.live.group_store import LiveGroup


@dataclass(frozen=True)
class Rewards:
    """The means of the run's first groups, and of its latest."""

    first: tuple[float, ...] = ()
    last: tuple[float, ...] = ()


class LiveGoal:
    def __init__(self, settings: Train, trained: int, rewards: Rewards) -> None:
        self.reached = False
        self.share: float | None = None
        self.time_s = 0.0
        self.notes: dict[str, Any] = {}
        """More fields for the next step's record."""
        self._settings = settings
        self._trained = trained
        self._first_rewards = list(rewards.first)
        self._last_rewards = deque(rewards.last, maxlen=settings.target_window_groups)

    def trained(self, groups: list[LiveGroup], result: StepResult) -> None:
        rewards = [fmean(sample.reward for sample in group.samples) for group in groups]
        self._trained += len(groups)
        self._first_rewards += rewards[: max(0, self._settings.target_window_groups - len(self._first_rewards))]
        self._last_rewards += rewards
        self.notes |= {
            "reward_mean": fmean(rewards),
            "grad_norm": result.grad_norm,
            "updated": result.updated,
            "logprob_gap": result.logprob_gap,
            "prompt_ids": [group.row for group in groups],
        }

    def account(self, seen: Observation) -> dict[str, Any]:
        self.check(seen.step, seen.time_s)
        record, self.notes = self.notes, {}
        return record

    def check(self, step: int, time_s: float) -> None:
        settings, recent, self.time_s = self._settings, self._last_rewards, time_s
        budgets = ((step, settings.steps), (self._trained, settings.max_groups), (time_s, settings.max_time_s))
        self.share = max((spent / budget for spent, budget in budgets if budget), default=None)
        target = settings.target_reward
        on_target = target is not None and len(recent) == recent.maxlen and fmean(recent) >= target
        self.reached = on_target or (self.share or 0) >= 1

    def rewards(self) -> Rewards:
        return Rewards(tuple(self._first_rewards), tuple(self._last_rewards))
