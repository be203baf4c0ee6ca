"""Watches for the signs that come before a collapse, and for a task that has little left to teach.

None of them is sure enough to call a collapse. Each is reason enough not to raise the learning rate.
"""

from dataclasses import dataclass, field, replace

from controller.observation import Observation
from controller.signals.average import Average
from controller.signals.drift import REMEMBERED_STEPS, plausible

HALF_LIFE_STEPS = 3.0
ENTROPY_RISE = 1.25
"""The entropy has risen once it is this multiple of its lowest."""
GAP_RISE = 2.0
"""The gap at lag 0 has risen once it is this multiple of its lowest, and large beside the KL budget."""
TAUGHT_LEFT = 0.75
"""The task is wearing out once the share of groups that teach has fallen to this share of its highest."""
TAUGHT_HALF_LIFE_STEPS, TAUGHT_LEVEL_STEPS = 1.5, 6.0
"""The half-lives of that share as it is now, and of the level that it has held."""


@dataclass(frozen=True)
class Strain:
    entropy: Average = field(default_factory=Average)
    lowest_entropy: float | None = None
    gap: float = 0.0
    """The latest KL between sampler and trainer for the same weights."""
    lowest_gap: float | None = None
    taught_share: Average = field(default_factory=Average)
    taught_level: Average = field(default_factory=Average)
    highest_taught_share: float = 0.0
    taught_steps: int = 0
    schedule_scales: tuple[float, ...] = ()
    """What the job's schedule put on the rate of the latest steps, newest first."""

    def observe(self, observation: Observation) -> "Strain":
        trainer = observation.trainer
        taught = (
            observation.taught * observation.batch.groups if trainer.taught_groups is None else trainer.taught_groups
        )
        share = taught / max(observation.batch.groups, 1)
        level = self.taught_level.add(share, observation.step, TAUGHT_LEVEL_STEPS)
        settled = level.samples >= HALF_LIFE_STEPS
        strain = replace(
            self.with_entropy(trainer.entropy, observation.step),
            taught_share=self.taught_share.add(share, observation.step, TAUGHT_HALF_LIFE_STEPS),
            taught_level=level,
            highest_taught_share=max(self.highest_taught_share, level.mean * settled),
            taught_steps=self.taught_steps + observation.taught,
            schedule_scales=(observation.schedule_scale, *self.schedule_scales)[:REMEMBERED_STEPS],
        )
        _, at_lag_0 = trainer.kl_by_lag.get(0, (0, None))
        gap = plausible(at_lag_0 if trainer.update_kl is None else trainer.update_kl_floor)
        return strain if gap is None else replace(strain, gap=gap, lowest_gap=_lower(self.lowest_gap, gap))

    def with_entropy(self, nats: float | None, step: int) -> "Strain":
        if not plausible(nats):
            return self
        entropy = self.entropy.add(nats, step, HALF_LIFE_STEPS)
        return replace(self, entropy=entropy, lowest_entropy=_lower(self.lowest_entropy, entropy.mean))

    @property
    def warming_up(self) -> bool:
        """Whether the job's schedule is still on its way up to the full rate."""
        now, *earlier = self.schedule_scales or (1.0,)
        return now < 1 and (not earlier or now > earlier[0])

    @property
    def left_to_teach(self) -> float:
        """This is 1 while about as many groups teach as ever did, and falls to 0 with their share."""
        enough = TAUGHT_LEFT * self.highest_taught_share
        return min(self.taught_share.mean / enough, 1.0) if enough else 1.0

    def shows(self, kl_budget: float) -> bool:
        """Whether the entropy or the gap has risen, or the task is wearing out."""
        entropy = self.entropy.mean - self.entropy.standard_error
        entropy_rose = self.lowest_entropy is not None and entropy > ENTROPY_RISE * self.lowest_entropy
        gap_rose = self.lowest_gap is not None and self.gap > GAP_RISE * self.lowest_gap + kl_budget
        return entropy_rose or gap_rose or self.left_to_teach < 1


def _lower(lowest: float | None, value: float) -> float:
    return value if lowest is None else min(lowest, value)
