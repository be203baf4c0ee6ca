"""Decides when a live run ends, and sets the fields that only a live step's record has."""

import math
from collections import deque
from statistics import fmean
from typing import Any

from controller.decision import Plateau
from controller.observation import Observation
from controller.watchdog.health import Health
from trainer.batch import StepResult
from trimtab.config.job import Job
from trimtab.live.checkpoints.progress import Progress, Rewards
from trimtab.live.group_store import StoredGroup
from trimtab.live.pass_rates import figures_of
from trimtab.live.prompts.order import PromptOrder
from trimtab.live.schedule import schedule_scale
from trimtab.records.step_record import StepRecord


class LiveStopRule:
    """Ends the run at the first of the job's limits: on steps, groups, time, reward, or steps without learning."""

    def __init__(self, job: Job, start: Progress, max_groups: int | None) -> None:
        self._last_step: tuple[list[StoredGroup], StepResult, int] | None = None
        self._evaluation: dict[str, Any] | None = None
        self.stand_ins: list[float] = []
        """A reward for each prompt that was skipped among those of the latest step."""
        self._settings = job.train
        self._max_groups = max_groups
        self._first_batch = job.start.batch_groups
        self._trained = start.closed.get("trained", 0)
        self._last_rewards = deque(start.rewards.last, maxlen=job.train.target_window_groups)
        self._plateau_ends_at = math.inf
        self.reached = False
        self.ended_by: Plateau | None = None
        """Set if the run is over because it has stopped learning."""
        self._check(start.step, start.time_s)

    def trained(self, groups: list[StoredGroup], result: StepResult, faults: int, prompts: PromptOrder) -> None:
        """Count a step, and tell `prompts` its rewards. `faults` is the run's count of them so far."""
        self._last_step = groups, result, faults
        self._trained += len(groups)
        self.stand_ins = []
        for group, reward in zip(groups, _mean_rewards(groups), strict=True):
            stand_ins = prompts.note(group.row, group.is_equal, reward)
            self.stand_ins += stand_ins
            self._last_rewards += (*stand_ins, reward)

    def evaluated(self, evaluation: dict[str, Any]) -> None:
        """Keep a record of `evals.jsonl` for the next step's record."""
        self._evaluation = evaluation

    def account(self, observation: Observation) -> None:
        self._check(observation.step, observation.time_s)

    def end_on_plateau(self, step: int, health: Health) -> None:
        """End the run after this step, if it has not been learning for as long as the job allows."""
        patience = self._settings.stop_after_plateau_steps
        self._plateau_ends_at = health.plateau_step + patience if patience and health.plateau else math.inf
        if step >= self._plateau_ends_at and not self.reached:
            self.reached = True
            self.ended_by = health.plateau

    def add_to(self, record: StepRecord) -> None:
        assert self._last_step
        groups, result, faults = self._last_step
        self._last_step = None  # the groups hold every token of the batch
        names = {name: None for group in groups for name in group.metrics}
        record.reward_mean = fmean(_mean_rewards(groups) + self.stand_ins)
        record.rewards = {name: fmean(each.metrics[name] for each in groups if name in each.metrics) for name in names}
        record.loss_metrics = {name: mean for name, mean in result.loss_metrics.items() if math.isfinite(mean)}
        record.grad_norm = result.grad_norm
        record.updated = result.updated
        record.logprob_gap = result.logprob_gap
        record.prompt_ids = [group.row for group in groups]
        record.faults = faults
        if record.has("turns_mean"):  # an episode can run out of tokens short of `max_tokens`
            record.cut_off_share = fmean(rollout.cut_off for group in groups for rollout in group.finished)
        if played := [each for group in groups for each in group.played]:
            record.segments_mean = fmean(1 + len(each.breaks) for each in played)
            record.forked_share = fmean(bool(each.breaks) for each in played)
        if self._evaluation:
            record.eval_reward_mean = self._evaluation["reward_mean"]
            record.eval = figures_of(self._evaluation)
            self._evaluation = None

    def would_end(self, step: int, groups: list[StoredGroup], time_s: float) -> bool:
        """Whether a step that hasn't been counted yet reaches one of the job's limits."""
        if step >= self._plateau_ends_at:
            return True
        recent = self._last_rewards.copy()
        recent += _mean_rewards(groups)
        return self._is_on_target(recent) or (self._share(step, self._trained + len(groups), time_s) or 0) >= 1

    def _check(self, step: int, time_s: float) -> None:
        self.time_s = time_s
        self.share = self._share(step, self._trained, time_s)
        share_after_next = self._share(step + 1, self._trained + self._first_batch, time_s)
        self.schedule_scale = schedule_scale(self._settings, step, self.share, share_after_next)
        self.reached = self._is_on_target(self._last_rewards) or (self.share or 0) >= 1

    def _share(self, step: int, groups: int, time_s: float) -> float | None:
        settings = self._settings
        budgets = ((step, settings.steps), (groups, self._max_groups), (time_s, settings.max_time_s))
        return max((spent / budget for spent, budget in budgets if budget), default=None)

    def _is_on_target(self, recent: deque[float]) -> bool:
        target = self._settings.target_reward
        return target is not None and len(recent) == recent.maxlen and fmean(recent) >= target

    def rewards(self) -> Rewards:
        return Rewards(last=tuple(self._last_rewards))


def _mean_rewards(groups: list[StoredGroup]) -> list[float]:
    return [fmean(sample.reward for sample in group.samples) for group in groups]
