"""Watches for the signs that come before a collapse, and for a task in which few groups still have a gradient.

None of them is sure enough to call a collapse. Each is reason enough not to raise the learning rate.
The entropy's average here is slower than that of `health.py`, which calls a collapse, and skips implausible readings.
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
GRADIENT_FALL = 0.75
"""The share of groups with a gradient has fallen once it is this multiple of its highest."""
SHARE_HALF_LIFE_STEPS = 1.5
LEVEL_HALF_LIFE_STEPS = 6.0
"""The half-lives of that share as it is now, and of the level that it has held."""


@dataclass(frozen=True)
class Strain:
    entropy: Average = field(default_factory=Average)
    lowest_entropy: float | None = None
    gap: float = 0.0
    """The latest KL between sampler and trainer for the same weights."""
    lowest_gap: float | None = None
    taught_share: Average = field(default_factory=Average)
    """The share of a step's groups that have a gradient. `taught_level` is a slower average of it."""
    taught_level: Average = field(default_factory=Average)
    highest_taught_share: float = 0.0
    taught_steps: int = 0
    schedule_scales: tuple[float, ...] = ()
    """What the job's schedule put on the rate of the latest steps, newest first."""

    def observe(self, observation: Observation) -> "Strain":
        trainer = observation.trainer
        groups = observation.batch.groups
        with_gradient = trainer.taught_groups
        if with_gradient is None:
            with_gradient = groups if observation.taught else 0
        share = with_gradient / max(groups, 1)
        level = self.taught_level.add(share, observation.step, LEVEL_HALF_LIFE_STEPS)
        strain = replace(
            self.with_entropy(trainer.entropy, observation.step),
            taught_share=self.taught_share.add(share, observation.step, SHARE_HALF_LIFE_STEPS),
            taught_level=level,
            schedule_scales=(observation.schedule_scale, *self.schedule_scales)[:REMEMBERED_STEPS],
        )
        if level.samples >= HALF_LIFE_STEPS:
            strain = replace(strain, highest_taught_share=max(self.highest_taught_share, level.mean))
        if observation.taught:
            strain = replace(strain, taught_steps=self.taught_steps + 1)
        _, at_lag_0 = trainer.kl_by_lag.get(0, (0, None))
        gap = plausible(at_lag_0 if trainer.update_kl is None else trainer.update_kl_floor)
        if gap is None:
            return strain
        return replace(strain, gap=gap, lowest_gap=_lower(self.lowest_gap, gap))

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
    def gradient_left(self) -> float:
        """This is 1 while about as many groups have a gradient as ever did, and falls to 0 with their share."""
        enough = GRADIENT_FALL * self.highest_taught_share
        return min(self.taught_share.mean / enough, 1.0) if enough else 1.0

    def shows_a_warning_sign(self, kl_budget: float) -> bool:
        """Whether the entropy or the gap has risen, or the share of groups with a gradient has fallen."""
        entropy = self.entropy.mean - self.entropy.standard_error
        entropy_rose = self.lowest_entropy is not None and entropy > ENTROPY_RISE * self.lowest_entropy
        gap_rose = self.lowest_gap is not None and self.gap > GAP_RISE * self.lowest_gap + kl_budget
        return entropy_rose or gap_rose or self.gradient_left < 1


def _lower(lowest: float | None, value: float) -> float:
    return value if lowest is None else min(lowest, value)
