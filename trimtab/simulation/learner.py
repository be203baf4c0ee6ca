"""Models how much a simulated step learns, and what a real trainer would measure during that step.

These are the simulator's assumptions about learning; docs/simulator.md states them. They are the truth that the
controller's model in `controller/model/goodput.py` is tested against, so they share no code with it.
"""

import math
from collections import Counter
from typing import Any

import numpy as np

from controller.observation import Observation, TrainerReading
from controller.state import State
from trimtab.records.step_record import StepRecord
from trimtab.scheduling.ledger import Outcome
from trimtab.simulation.conditions import conditions_at
from trimtab.simulation.scenario import Scenario

ESS_READING_NOISE = 0.3
"""The relative standard deviation of `1/ESS - 1` when it is measured on one group."""
RECOVERY_S = 120.0
"""The assumed time for a trainer to restart from a checkpoint, after it has lost GPUs or collapsed."""


class Learner:
    """Tracks the progress of a simulated run, and stops the run at the scenario's `target_progress`."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.reached = False
        self.schedule_scale = 1.0
        self.share: float | None = 0.0
        self.conditions = conditions_at(scenario, 0.0)
        self.overshoot_s = 0.0
        """The part of the last step's time that came after the target was reached."""
        self.learning_rate = scenario.learning_rate
        self._scenario = scenario
        self._rng = np.random.default_rng([seed, 1])
        self._progress = 0.0
        self._gain = 0.0  # the progress of the latest step

    def jitter(self) -> float:
        sigma = self._scenario.timing_noise
        return math.exp(sigma * self._rng.standard_normal() - sigma**2 / 2)

    def step(
        self, outcomes: list[Outcome], version: int, trainers: int, rate_scale: float, batch_growth: float = 1.0
    ) -> TrainerReading:
        _, costs, phase = self.conditions
        groups = len(outcomes)
        lags = Counter(version - outcome.oldest_version for outcome in outcomes)
        growth = {lag: phase.ess_decay_per_lag * (lag * rate_scale) ** self._scenario.ess_lag_power for lag in lags}
        noise = phase.noise_scale_groups * (1 + sum(growth[lag] * count for lag, count in lags.items()) / groups)
        mean_lag = sum(lag * count for lag, count in lags.items()) / groups
        self._gain = groups / (groups + noise) * self._rate_efficiency(rate_scale, groups)
        self._gain /= 1 + phase.bias_per_lag * mean_lag

        tokens, train_s = self._work(outcomes, trainers)
        ess_by_lag = {lag: (n * self._scenario.group_size, self._ess(growth[lag], n)) for lag, n in lags.items()}
        ess = groups / sum(lags[lag] / ess for lag, (_, ess) in ess_by_lag.items())
        publish_s = costs.publish_s * self.jitter()
        return TrainerReading(train_s, publish_s, tokens, ess, ess_by_lag, *self._noise(noise, groups))

    def account(self, observation: Observation) -> None:
        self._progress += self._gain
        self.share = self._progress / self._scenario.target_progress
        self.conditions = conditions_at(self._scenario, self.share)
        if self.share >= 1:
            self.reached = True
            self.overshoot_s = observation.interval_s * (self._progress - self._scenario.target_progress) / self._gain

    def add_to(self, record: StepRecord) -> None:
        record.progress = self._progress

    def figures(self) -> dict[str, Any]:
        """What this learner adds to the run's summary."""
        return {}

    def keep(self, step: int, state: State) -> None:
        """Offer this step as one to roll back to. The formula gives no rewards, so its runs never collapse."""

    def roll_back(self, step: int, collapsed: State) -> State:
        """Go back to a kept step that is no later than this one, and return the controller's state to go on with."""
        return collapsed

    def _work(self, outcomes: list[Outcome], trainers: int) -> tuple[int, float]:
        """The tokens that the trainer computes on for these groups, and the time that it takes."""
        costs = self.conditions.costs
        learnt = [outcome for outcome in outcomes if not outcome.skipped]
        tokens = sum(each.prompt_tokens * len(each.response_tokens) + sum(each.response_tokens) for each in learnt)
        tokens += sum(episode.observation_tokens for each in learnt for episode in each.episodes)
        fixed_s = costs.train_base_s + (costs.train_sharding_s if trainers > 1 else 0)
        return tokens, (fixed_s + tokens * costs.train_token_s / trainers) * self.jitter()

    def _rate_efficiency(self, rate_scale: float, groups: int) -> float:
        """The share of progress kept at this learning rate. The job's rate is assumed best for its starting batch."""
        noise = self.conditions.phase.noise_scale_groups
        ratio = rate_scale * math.sqrt((1 + noise / groups) / (1 + noise / self._scenario.start.batch_groups))
        return max(0.01, ratio * (2 - ratio))

    def _ess(self, growth: float, groups: int) -> float:
        excess = (1 + growth) / self._scenario.ess_at_lag_0 - 1
        return 1 / (1 + excess * math.exp(ESS_READING_NOISE / math.sqrt(groups) * self._rng.standard_normal()))

    def _noise(self, noise: float, groups: int) -> tuple[float | None, float | None]:
        """Draws two half-batch gradients around a unit true gradient, and returns the signal and variance estimates."""
        if groups < 2:
            return None, None
        first = groups // 2
        second = groups - first
        size = self._scenario.noise_dimensions
        means = self._rng.standard_normal((2, size)) * np.sqrt([[noise / size / first], [noise / size / second]])
        means[:, 0] += 1
        gap = means[0] - means[1]
        return float(means[0] @ means[1]), float(gap @ gap) * first * second / groups
