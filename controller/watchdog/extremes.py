"""Counts the groups at either end of the reward's range. A model that stays at an end gets no gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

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
    stuck_steps: int = 0
    stuck_groups: int = 0
    """The latest steps in which none did, and their groups."""
    top_share: Average = field(default_factory=Average)
    """The share of the recent groups that earned the highest reward."""

    def add(self, rewards: Sequence[float], step: int) -> "Extremes":
        known = (self.lowest, self.highest) if self.groups else ()
        lowest = min((*rewards, *known))
        highest = max((*rewards, *known))
        is_new_floor = lowest < self.lowest
        above_before = self.groups if is_new_floor else self.groups_above
        above = sum(reward > lowest for reward in rewards)
        stuck_steps, stuck_groups = (0, 0) if is_new_floor else (self.stuck_steps, self.stuck_groups)
        top_share = self.top_share._replace(mean=0.0) if highest > self.highest else self.top_share
        at_top = sum(reward == highest for reward in rewards) if highest > lowest else 0
        return Extremes(
            lowest=lowest,
            highest=highest,
            groups=self.groups + len(rewards),
            groups_above=above_before + above,
            stuck_steps=0 if above else stuck_steps + 1,
            stuck_groups=0 if above else stuck_groups + len(rewards),
            top_share=top_share.add(at_top / len(rewards), step, 2 * RECENT_STEPS),
        )

    @property
    def is_stuck(self) -> bool:
        """Whether a model that once earned more has earned only the lowest reward for a while."""
        return self.groups_above > 0 and self.stuck_steps >= 2 * RECENT_STEPS

    @property
    def is_surely_stuck(self) -> bool:
        """Whether it can't be luck that all the better groups came before the latest steps."""
        if not self.is_stuck:
            return False
        earlier = self.groups - self.stuck_groups
        log_chance = _log_choose(earlier, self.groups_above) - _log_choose(self.groups, self.groups_above)
        return log_chance < math.log(SURE_CHANCE)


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
