"""Puts a policy that really learns under the simulator's clock, and ends the run at a held-out reward.

The simulator decides how long everything takes and how stale each group is. The policy's responses are a few tokens
long, and each token stands for an equal part of the simulated response, with the weights that were loaded at that time.

Its loss, Adam and noise estimate are the real trainer's. The baselines still scale their rate by the phase's
`noise_scale_groups`.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from controller.observation import Observation, TrainerReading
from controller.state import State
from trainer.batch import StepResult
from trimtab.records.step_record import StepRecord
from trimtab.records.trainer_reading import reading_of
from trimtab.scheduling.ledger import Outcome
from trimtab.simulation.conditions import conditions_at
from trimtab.simulation.learner import RECOVERY_S, Learner
from trimtab.simulation.learning.network import Adam
from trimtab.simulation.learning.student import Student
from trimtab.simulation.learning.tasks import task_named
from trimtab.simulation.scenario import RealLearning, Scenario

KEEP_EVERY_STEPS = 10


def learner_for(scenario: Scenario, seed: int) -> Learner:
    return RealLearner(scenario, scenario.learner, seed) if scenario.learner else Learner(scenario, seed)


class RealLearner(Learner):
    def __init__(self, scenario: Scenario, settings: RealLearning, seed: int) -> None:
        super().__init__(scenario, seed)
        self._settings = settings
        self._student = Student(task_named(settings.task), seed, scenario.staleness_ceiling)
        self._first_reward = self._reward = self._best_reward = self._student.held_out_reward
        self._kept: dict[int, tuple[Adam, State]] = {}
        self._last_step: tuple[float, StepResult] | None = None
        self._recovery_s = 0.0
        self._updates = 0
        self.share = None  # a live run with a target reward doesn't know how far it has to go either

    def step(
        self, outcomes: list[Outcome], version: int, trainers: int, rate_scale: float, batch_growth: float = 1.0
    ) -> TrainerReading:
        """Also puts the real rewards into `outcomes`."""
        lags = self._lags(outcomes, version)
        result, entropy, rewards = self._student.step(lags, self.learning_rate * rate_scale, batch_growth)
        means = rewards.mean(axis=1).tolist()
        skipped = (np.ptp(rewards, axis=1) == 0).tolist()
        for index, outcome in enumerate(outcomes):
            outcomes[index] = outcome._replace(reward=means[index], skipped=skipped[index])
        self._last_step = float(rewards.mean()), result
        if result.updated:
            self._updates += 1
        tokens, train_s = self._work(outcomes, trainers)
        publish_s = self.conditions.costs.publish_s * self.jitter() + self._recovery_s
        self._recovery_s = 0.0
        reading = reading_of(replace(result, computed_tokens=tokens), entropy, train_s, publish_s)
        return replace(reading, taught_groups=skipped.count(False))

    def account(self, observation: Observation) -> None:
        before = self._reward
        self._reward = self._student.held_out_reward
        self._best_reward = max(self._best_reward, self._reward)
        target = self._settings.target_reward
        late_s = observation.time_s - 3600 * self._settings.max_hours
        if self._reward >= target:
            if before < target:
                self.overshoot_s = observation.interval_s * (self._reward - target) / (self._reward - before)
        elif late_s >= 0:
            self.overshoot_s = late_s
        else:
            share = (self._best_reward - self._first_reward) / (target - self._first_reward)
            self.conditions = conditions_at(self._scenario, share)
        self.reached = self._reward >= target or late_s >= 0

    def add_to(self, record: StepRecord) -> None:
        assert self._last_step
        record.reward_mean, result = self._last_step
        record.grad_norm = result.grad_norm
        record.updated = result.updated
        record.held_out_reward = self._reward

    def figures(self) -> dict[str, Any]:
        reached = self._reward >= self._settings.target_reward
        return {"held_out_reward": self._reward, "reached_target": reached, "updates": self._updates}

    def keep(self, step: int, state: State) -> None:
        if step % KEEP_EVERY_STEPS == 0:
            good = self._good_step(state.signals.health.healthy_step)
            self._kept = {at: kept for at, kept in self._kept.items() if at >= good}
            self._kept[step] = self._student.snapshot(), state

    def roll_back(self, step: int, collapsed: State) -> State:
        good = self._good_step(step)
        self._kept = {good: self._kept[good]}
        weights, state = self._kept[good]
        self._student.restore(weights)
        self._recovery_s = RECOVERY_S
        return state.rolled_back(collapsed.rollbacks, collapsed.rate_cap)

    def _good_step(self, healthy_step: int) -> int:
        return max((step for step in self._kept if step <= healthy_step), default=0)

    def _lags(self, outcomes: list[Outcome], version: int) -> np.ndarray:
        """Each token's lag, by group, rollout and token. The longest rollout spans all of its group's versions."""
        tokens = self._student.task.difficulty.tokens
        lengths = np.array([each.response_tokens for each in outcomes])
        spans = np.array([(each.oldest_version, each.newest_version or each.oldest_version) for each in outcomes])
        oldest, newest = spans.T[:, :, None, None]
        done = (lengths / lengths.max(axis=1, keepdims=True))[:, :, None] * (np.arange(tokens) + 0.5) / tokens
        lags: np.ndarray = version - oldest - (done * (newest - oldest + 1)).astype(int)
        return np.maximum(lags, 0)
