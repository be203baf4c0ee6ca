"""Counts the groups at either end of the reward's range. A model that stays at an end gets no gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from controller.observation import Observation
from controller.signals.average import Average
from controller.watchdog.thresholds import DIP, RECENT_STEPS, SURE_CHANCE


@dataclass(frozen=True)
class Extremes:
    lowest: float = 0.0
    highest: float = 0.0
    groups: int = 0
    groups_above: int = 0
    """Those that earned more than the lowest reward."""
    reward_sum: float = 0.0
    stuck_steps: int = 0
    stuck_groups: int = 0
    stuck_above: int = 0
    stuck_sum: float = 0.0
    """The latest steps in which hardly any group earned more than the lowest, and their part of the sums above."""
    top_share: Average = field(default_factory=Average)
    """The share of the recent groups that earned the highest reward."""

    def add(self, rewards: Sequence[float], step: int) -> "Extremes":
        known = (self.lowest, self.highest) if self.groups else ()
        lowest = min((*rewards, *known))
        highest = max((*rewards, *known))
        before = replace(self.unstuck(), groups_above=self.groups) if lowest < self.lowest else self
        above = sum(reward > lowest for reward in rewards)
        top_share = self.top_share._replace(mean=0.0) if highest > self.highest else self.top_share
        at_top = sum(reward == highest for reward in rewards) if highest > lowest else 0
        after = Extremes(
            lowest=lowest,
            highest=highest,
            groups=before.groups + len(rewards),
            groups_above=before.groups_above + above,
            reward_sum=before.reward_sum + math.fsum(rewards),
            stuck_steps=before.stuck_steps + 1,
            stuck_groups=before.stuck_groups + len(rewards),
            stuck_above=before.stuck_above + above,
            stuck_sum=before.stuck_sum + math.fsum(rewards),
            top_share=top_share.add(at_top / len(rewards), step, 2 * RECENT_STEPS),
        )
        return after if not above or after._is_only_luck(above / len(rewards)) else after.unstuck()

    def unstuck(self) -> "Extremes":
        return replace(self, stuck_steps=0, stuck_groups=0, stuck_above=0, stuck_sum=0.0)

    @property
    def is_stuck(self) -> bool:
        """Whether a model that once earned more has earned little but the lowest reward for a while."""
        return self.groups_above > 0 and self.stuck_steps >= 2 * RECENT_STEPS

    @property
    def is_surely_stuck(self) -> bool:
        """Whether it can't be chance that so many of the better groups came before the latest steps."""
        if not self.is_stuck:
            return False
        ways_before = _log_choose(self.groups - self.stuck_groups, self.groups_above - self.stuck_above)
        ways_since = _log_choose(self.stuck_groups, self.stuck_above)
        return ways_before + ways_since - _log_choose(self.groups, self.groups_above) < math.log(SURE_CHANCE)

    def stuck_in_words(self) -> str:
        if not self.stuck_above:
            return f"each of the last {self.stuck_steps} steps got only the lowest reward, {self.lowest:.3g}"
        lucky = f"only {self.stuck_above} of the last {self.stuck_groups} groups"
        earlier = f"{self.groups_above - self.stuck_above} of the {self.groups - self.stuck_groups} before them did"
        return f"{lucky} got more than the lowest reward, {self.lowest:.3g}, while {earlier}"

    def _is_only_luck(self, latest_share: float) -> bool:
        """Whether the better groups of the stuck steps are far rarer than before, and earn less than half as much.

        A ruined model is still right now and then. A sound one may earn as much as ever from fewer prompts.
        """
        earlier = self.groups - self.stuck_groups
        if not earlier:
            return False
        share = (self.groups_above - self.stuck_above) / earlier
        halfway = ((self.reward_sum - self.stuck_sum) / earlier + self.lowest) / 2
        are_rare = latest_share < share and self.stuck_above < DIP * share * self.stuck_groups
        return are_rare and self.stuck_sum < halfway * self.stuck_groups


@dataclass(frozen=True)
class Teaching:
    """How many of the groups still have a gradient."""

    share: Average = field(default_factory=Average)
    level: Average = field(default_factory=Average)
    """A slower average of that share."""
    highest_level: float = 0.0

    def observe(self, observation: Observation) -> "Teaching":
        groups = observation.batch.groups
        with_gradient = observation.trainer.taught_groups
        if with_gradient is None:
            with_gradient = groups if observation.taught else 0
        share = with_gradient / max(groups, 1)
        level = self.level.add(share, observation.step, 2 * RECENT_STEPS)
        return Teaching(
            share=self.share.add(share, observation.step, RECENT_STEPS / 2),
            level=level,
            highest_level=max(self.highest_level, level.mean if level.samples >= RECENT_STEPS else 0.0),
        )

    @property
    def gradient_left(self) -> float:
        """This is 1 while about as many groups have a gradient as ever did, and falls to 0 with their share."""
        enough = (1 - DIP) * self.highest_level
        return min(self.share.mean / enough, 1.0) if enough else 1.0


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
