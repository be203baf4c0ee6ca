"""Watches whether the model is learning: the reward's trend, the entropy, and whether either has collapsed.

A fall of the reward is the model's doing only if the prompts are alike before and after it. So a prompt that a run
skips still counts, with its latest reward. Unshuffled prompts may simply get harder, so there a fall needs a second
sign: the reward is all but gone, or the entropy has jumped or plunged.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from controller.decision import Alarm, Plateau
from controller.model.fitting import Array
from controller.observation import Observation
from controller.signals.average import Average

FAST_STEPS = 2.0
SLOW_STEPS = 6.0
SCATTER_STEPS = 30.0
"""The half-lives of the reward as it is now, of the level that it has held, and of how much it varies."""
FIRST_STEPS = 3
"""These steps set the starting reward and entropy."""
FEWEST_STEPS = 6
SETTLING_STEPS = 12
"""The first batches have the shortest responses, which may earn more. Until this step, only a deep fall counts."""
TREND_STEPS = 30
STANDARD_ERRORS = 6.0
"""A run makes thousands of comparisons, so a collapse must be this far beyond chance."""
BEST_ERRORS = 3.0
"""The best reward so far is taken this many standard errors below its reading, as it is the luckiest of many."""
LOST_GAIN = 0.5
"""The reward has collapsed when it has lost this share of all that it gained."""
NOTABLE_SPREADS = 0.25
"""A change in the reward that is smaller than this share of its spread between prompts doesn't count."""
STUCK_CHANCE = 1e-6
ENTROPY_LEFT = 0.1
"""The entropy has collapsed when only this share of it is left, and the reward has gained nothing."""
HIGH_REWARD = 0.6
"""A reward is high beyond this share of the way from the lowest to the highest seen. Then entropy is expected to go."""
REWARD_GONE = 0.1
ENTROPY_FACTOR = 3.0
"""The second signs: this share of the best reward is left above the lowest, or the entropy has moved so many times."""
HARDER_STEPS = 30
"""A fall on unshuffled prompts that lasts this long with no second sign is the new level."""


class Floor(NamedTuple):
    """Counts the groups at the lowest reward yet seen. A ruined model earns nothing else, and so gets no gradient."""

    reward: float = 1e30
    groups: int = 0
    groups_above: int = 0
    stuck_steps: int = 0
    stuck_groups: int = 0

    def add(self, rewards: Array) -> "Floor":
        floor = self
        lowest = float(rewards.min())
        if lowest < self.reward:  # every earlier group was above this one
            floor = Floor(lowest, groups=self.groups, groups_above=self.groups)
        floor = floor._replace(groups=floor.groups + len(rewards))
        above = int(np.count_nonzero(rewards > floor.reward))
        if above:
            return floor._replace(groups_above=floor.groups_above + above, stuck_steps=0, stuck_groups=0)
        return floor._replace(stuck_steps=floor.stuck_steps + 1, stuck_groups=floor.stuck_groups + len(rewards))

    @property
    def beyond_chance(self) -> bool:
        """Whether it can't be luck that all the better groups came before the latest steps."""
        chance = (1 - self.stuck_groups / self.groups) ** self.groups_above
        return self.stuck_steps >= FEWEST_STEPS and chance < STUCK_CHANCE


@dataclass(frozen=True)
class Health:
    reward: Average = field(default_factory=Average)
    level: Average = field(default_factory=Average)
    jitter: Average = field(default_factory=Average)
    """The variance of a step's mean reward. It comes from the change between steps, so a trend hardly adds to it."""
    spread: Average = field(default_factory=Average)
    """The standard deviation of the reward between the groups of a step."""
    entropy: Average = field(default_factory=Average)
    groups: Average = field(default_factory=Average)
    thinning: float = 1.0
    """How many times smaller the latest batch is than those that `jitter` was measured on."""
    floor: Floor = field(default_factory=Floor)
    top_reward: float = -1e30
    recent_rewards: tuple[float, ...] = ()
    first_reward: float = 0.0
    best_reward: float = 0.0
    first_entropy: float = 0.0
    healthy_step: int = 0
    """The latest step whose weights are known to be good. Rewards come from older weights, so it trails the run."""
    collapse: str | None = None
    """While the run is collapsed, this says what was measured when that was noticed."""
    collapse_step: int = 0
    """The step at which the latest collapse was noticed."""
    doubted_steps: int = 0
    """For how many steps in a row the run has not been near its best."""
    healthy_entropy: float = 0.0
    """The entropy when the run was last near its best."""

    @property
    def alarm(self) -> Alarm | None:
        return "collapse" if self.collapse else None

    @property
    def alarm_cause(self) -> str | None:
        return self.collapse

    @property
    def plateau(self) -> Plateau | None:
        return None

    @property
    def is_sound(self) -> bool:
        """Whether the run was near its best at its latest step."""
        return self.healthy_step > 0 and not self.doubted_steps and not self.collapse

    def observe(self, observation: Observation) -> "Health":
        step = observation.step
        groups = len(observation.batch.rewards)
        rewards = np.array([*observation.batch.rewards, *observation.batch.passed_over_rewards], dtype=float)
        if not groups or not (np.abs(rewards) < 1e30).all():
            return replace(self, entropy=self.entropy.add(observation.trainer.entropy, step, FAST_STEPS))
        mean = float(rewards.mean())
        floor = self.floor.add(rewards)
        # Steps that stay at the lowest reward don't vary, and would make a rare reward's absence look significant.
        varies = bool(self.recent_rewards) and floor.stuck_steps < 2
        change = (mean - self.recent_rewards[-1]) ** 2 / 2 if varies else None
        health = replace(
            self,
            reward=self.reward.add(mean, step, FAST_STEPS),
            level=self.level.add(mean, step, SLOW_STEPS),
            jitter=self.jitter.add(self.jitter.clipped(change), step, SCATTER_STEPS),
            spread=self.spread.add(float(rewards.std()), step, SCATTER_STEPS),
            entropy=self.entropy.add(observation.trainer.entropy, step, FAST_STEPS),
            groups=self.groups.add(groups, step, SCATTER_STEPS),
            thinning=max(1.0, self.groups.mean / groups),
            floor=floor,
            top_reward=max(self.top_reward, float(rewards.max())),
            recent_rewards=(*self.recent_rewards, mean)[-TREND_STEPS:],
        )
        if health.reward.samples == 1:  # a run that resumes with no history starts from good weights too
            health = replace(health, healthy_step=step - 1)
        if health.reward.samples <= FIRST_STEPS:
            entropy = max(self.first_entropy, health.entropy.mean)
            return replace(health._starting_from(health.level), first_entropy=entropy)
        settled_lower = health.reward.samples == SETTLING_STEPS and health.reward.mean < self.first_reward
        if settled_lower and not health._is_near_floor and not self.collapse:
            health = health._starting_from(health.reward)
        return health._judged(observation)

    def trend(self) -> tuple[float, float] | None:
        """The reward's change per step over the latest steps, and the standard error of that."""
        count = len(self.recent_rewards)
        if count < FEWEST_STEPS:
            return None
        steps = np.arange(count) - (count - 1) / 2
        rewards = np.array(self.recent_rewards)
        slope = float(steps @ rewards / (steps @ steps))
        residual_variance = np.var(rewards - slope * steps, ddof=2)
        return slope, math.sqrt(float(residual_variance / (steps @ steps)))

    @property
    def _is_near_floor(self) -> bool:
        """Whether the reward is nearer to the lowest than to where it began. One lucky response doesn't change that."""
        return self.reward.mean < (self.first_reward + self.floor.reward) / 2

    def _starting_from(self, reward: Average) -> "Health":
        return replace(self, first_reward=reward.mean, best_reward=self._lower_bound(reward))

    def _judged(self, observation: Observation) -> "Health":
        best = max(self.best_reward, self._lower_bound(self.reward), self._lower_bound(self.level))
        health = replace(self, best_reward=best)
        if health._is_near_its_best and (health._has_learnt or health._entropy_left > 0.5):
            sampled_by = observation.step - 1 - observation.batch.staleness_max - round(FAST_STEPS)
            step = max(self.healthy_step, sampled_by)
            return replace(health, healthy_step=step, healthy_entropy=self.entropy.mean, collapse=None, doubted_steps=0)

        health = replace(health, doubted_steps=self.doubted_steps + 1)
        if self.collapse or self.reward.samples < FEWEST_STEPS:
            return health
        prompts_may_be_harder = observation.batch.in_file_order and not health._has_second_sign
        if cause := health._cause_of_collapse(prompts_may_be_harder):
            return replace(health, collapse=cause, collapse_step=observation.step)
        if prompts_may_be_harder and health.doubted_steps >= HARDER_STEPS:
            return health._starting_from(self.reward)
        return health

    def _cause_of_collapse(self, prompts_may_be_harder: bool) -> str | None:
        now = self.reward.mean
        first = self.first_reward
        error = self._error(self.reward)
        allowed = self._allowed_fall
        if self.reward.samples < SETTLING_STEPS:
            allowed = max(allowed, LOST_GAIN * (first - self.floor.reward))
        fell = self.best_reward - now > max(allowed + error, STANDARD_ERRORS * error)
        if fell and not prompts_may_be_harder:
            return f"the reward fell from {self.best_reward:.3g} to {now:.3g} (give or take {error:.1g})"
        if self.floor.beyond_chance:
            return f"each of the last {self.floor.stuck_groups} groups got the lowest reward, {self.floor.reward:.3g}"
        if self._entropy_left < ENTROPY_LEFT and not self._has_learnt and now < first + self._notable_change:
            fall = f"the entropy fell from {self.first_entropy:.2g} to {self.entropy.mean:.2g}"
            return f"{fall}, while the reward only went from {first:.3g} to {now:.3g}"
        return None

    @property
    def _notable_change(self) -> float:
        return NOTABLE_SPREADS * self.spread.mean

    @property
    def _allowed_fall(self) -> float:
        return max(LOST_GAIN * (self.best_reward - self.first_reward), self._notable_change)

    @property
    def _is_near_its_best(self) -> bool:
        if self._is_near_floor or self.floor.stuck_steps:
            return False
        return self.reward.mean + self._error(self.reward) >= self.best_reward - self._allowed_fall / 4

    @property
    def _has_learnt(self) -> bool:
        lowest = self.floor.reward
        has_risen = self.best_reward > self.first_reward + 2 * self._notable_change
        is_high = self.reward.mean > lowest + HIGH_REWARD * (self.top_reward - lowest)
        return has_risen or is_high

    @property
    def _entropy_left(self) -> float:
        return self.entropy.mean / self.first_entropy if self.first_entropy > 0 else 1.0

    @property
    def _has_second_sign(self) -> bool:
        lowest = self.floor.reward
        before = self.healthy_entropy or self.first_entropy
        reward_gone = self.reward.mean - lowest < REWARD_GONE * (self.best_reward - lowest)
        return reward_gone or not before / ENTROPY_FACTOR <= self.entropy.mean <= before * ENTROPY_FACTOR

    def _lower_bound(self, average: Average) -> float:
        return average.mean - BEST_ERRORS * self._error(average)

    def _error(self, average: Average) -> float:
        return math.sqrt(self.jitter.mean * self.thinning / average.effective_samples)
