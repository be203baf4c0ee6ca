"""Measures drift: how far the trainer's weights have moved from those that sampled a token, as a KL divergence.

Drift is modelled as `floor + step_kl * rate^2 * squared_distance(lag)`. The floor is the mismatch between sampler and
trainer at lag 0, the rate is the multiple of the job's learning rate, and `step_kl` is what one step at the job's rate
would add.

A step gives a reading only if the reward moved the weights and the drift stands clear of the floor. Anything less
would pass for a tiny `step_kl`, and so for room to raise the rate. Rounding can also pass for drift, most of all at a
low rate. So a reading outweighs those at lower rates, and a KL that is no more than the floor still corrects an
estimate which predicted more than all of it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from controller.knobs import MOMENTUM, clamp
from controller.model.goodput import squared_distance
from controller.observation import Observation
from controller.policy import Estimation
from controller.signals.average import Average

REMEMBERED_STEPS = 64
ROUNDING_KL = 1e-10
"""Even in float32, rounding hides a smaller drift."""
MOST_NATS = 30.0
"""No vocabulary is so large that a token's entropy or KL could be higher. A higher drift counts as this much."""
LOG_KL_VARIANCE = 0.25
"""The guess at the variance of the logarithm of one reading."""

KlByLag = Mapping[int, tuple[int, float]]


def plausible(nats: float | None) -> float | None:
    return nats if nats is not None and 0 <= nats < MOST_NATS else None


def kept_after_a_rise(before: float, rate: float) -> float:
    """The weight that readings at an earlier rate keep beside one at this rate. Rounding blurs those of small steps."""
    return clamp(before / rate, 1e-6, 1.0) ** 2


class Travel(NamedTuple):
    """How far the weights have moved since a batch was sampled."""

    rate: float
    """The mean multiple of the job's learning rate in the steps since."""
    squared_distance: float
    """The mean over all the tokens, where one step at the job's rate covers 1."""
    own_share: float
    """The share of the stale tokens' KL that the steps caused. The rest is the floor."""

    @property
    def lowest_visible_share(self) -> float:
        """The share of the rate at which the drift would be twice what a reading needs."""
        return math.sqrt(2 * (1 - self.own_share) / self.own_share)


@dataclass(frozen=True)
class DriftSignals:
    floor: Average = field(default_factory=Average)
    log_step_kl: Average = field(default_factory=Average)
    """Single readings vary by a factor of several, so their logarithms are averaged."""
    read_at_rate: float | None = None
    """The rate of the latest of them."""
    travel_share: Average = field(default_factory=Average)
    """Tokens' mean `squared_distance` over that at the groups' mean lag. A group's lag is its oldest token's."""
    rate_scales: tuple[float, ...] = ()
    """The multiples of the job's learning rate that the latest steps used, newest first; 0 for no gradient."""
    schedule_scales: tuple[float, ...] = ()
    """The part of each that came from the job's schedule."""
    travel: Travel | None = None
    """What the latest batch showed, if it gave a reading."""
    is_bound: bool = False
    """Whether the latest step showed only that the drift is less than was thought."""

    @property
    def step_kl(self) -> float | None:
        return math.exp(self.log_step_kl.mean) if self.log_step_kl.samples else None

    @property
    def error_factor(self) -> float:
        """The factor within which `step_kl` is known."""
        return math.exp(min(self.log_step_kl.margin(LOG_KL_VARIANCE), MOST_NATS))

    @property
    def warming_up(self) -> bool:
        """Whether the job's schedule is still on its way up to the full rate."""
        now, *earlier = self.schedule_scales or (1.0,)
        return now < 1 and (not earlier or now > earlier[0])

    def observe(self, observation: Observation, settings: Estimation, rate_scale: float) -> "DriftSignals":
        trainer = observation.trainer
        rate_scale = rate_scale if observation.taught else 0.0
        signals = replace(self, schedule_scales=(observation.schedule_scale, *self.schedule_scales)[:REMEMBERED_STEPS])
        if trainer.update_kl is not None:
            return signals.add_direct(
                trainer.update_kl, trainer.update_kl_floor, observation.step, settings, rate_scale
            )
        lag = observation.batch.staleness_mean
        return signals.add(trainer.kl_by_lag, observation.step, lag, settings, rate_scale, observation.limits.momentum)

    def add_direct(
        self, kl: float, kl_floor: float | None, step: int, settings: Estimation, rate_scale: float
    ) -> "DriftSignals":
        """Take the KL between the weights before and after this step. The floor need not be measured each time."""
        half_life = settings.drift_half_life_steps
        floor = self.floor.add(plausible(kl_floor), step, half_life)
        signals = self._after_step(floor, rate_scale)
        floor_now = max(floor.mean, kl_floor or 0.0)
        if not rate_scale:
            return signals
        if not _stands_clear(kl, floor_now):
            return signals._bounded_by(kl, floor_now, rate_scale**2, rate_scale, step, half_life)
        log_step_kl = math.log(min(kl - floor.mean, MOST_NATS)) - 2 * math.log(rate_scale)
        return signals._with_reading(log_step_kl, rate_scale, step, half_life)

    def add(
        self,
        kl_by_lag: KlByLag,
        step: int,
        lag_mean: float,
        settings: Estimation,
        rate_scale: float,
        momentum: float = MOMENTUM,
    ) -> "DriftSignals":
        """Take the KL of this step's tokens, which shows how far the steps before it have moved the weights."""
        readings = {lag: (tokens, kl) for lag, (tokens, kl) in kl_by_lag.items() if tokens > 0 and kl >= 0}
        if readings and not self.floor.samples and 0 not in readings:  # no step has changed the weights yet
            readings = {0: max(readings.values())}
        _, at_lag_0 = readings.get(0, (0, None))
        floor = self.floor.add(self.floor.clipped(plausible(at_lag_0)), step, settings.noise_half_life_steps)
        signals = self._after_step(floor, rate_scale)

        stale = {lag: each for lag, each in readings.items() if lag > 0}
        distances = {lag: tokens * squared_distance(float(lag), momentum) for lag, (tokens, _) in stale.items()}
        expected = sum(distance * self._mean_rate(lag) ** 2 for lag, distance in distances.items())
        if not rate_scale or not expected:
            return signals
        stale_tokens = sum(tokens for tokens, _ in stale.values())
        mean_kl = sum(tokens * kl for tokens, kl in stale.values()) / stale_tokens
        rate = sum(tokens * self._mean_rate(lag) for lag, (tokens, _) in stale.items()) / stale_tokens
        half_life = settings.drift_half_life_steps
        floor_now = max(floor.mean, at_lag_0 or 0.0)
        if not _stands_clear(mean_kl, floor_now):
            return signals._bounded_by(mean_kl, floor_now, expected / stale_tokens, rate, step, half_life)

        log_step_kl = math.log(stale_tokens * min(mean_kl - floor.mean, MOST_NATS) / expected)
        all_tokens = sum(tokens for tokens, _ in readings.values())
        at_mean_lag = all_tokens * squared_distance(max(lag_mean, 1.0), momentum)
        share = sum(distances.values()) / at_mean_lag
        return replace(
            signals._with_reading(log_step_kl, rate, step, half_life),
            travel=Travel(rate, expected / all_tokens, 1 - floor.mean / mean_kl),
            travel_share=self.travel_share.add(share, step, half_life),
        )

    def _bounded_by(
        self, kl: float, floor: float, squared_distance: float, rate: float, step: int, half_life: float
    ) -> "DriftSignals":
        """Take a KL that is about the floor. One far below it, such as 0, means that something else is wrong."""
        is_about_the_floor = ROUNDING_KL < floor < 2 * kl
        if not (is_about_the_floor and self.step_kl and kl < self.step_kl * squared_distance):
            return self
        return replace(self._with_reading(math.log(kl / squared_distance), rate, step, half_life), is_bound=True)

    def _with_reading(self, log_step_kl: float, rate: float, step: int, half_life: float) -> "DriftSignals":
        earlier = self.log_step_kl.faded(kept_after_a_rise(self.read_at_rate or rate, rate))
        return replace(self, log_step_kl=earlier.add(log_step_kl, step, half_life), read_at_rate=rate)

    def _after_step(self, floor: Average, rate_scale: float) -> "DriftSignals":
        rate_scales = (rate_scale, *self.rate_scales)[:REMEMBERED_STEPS]
        return replace(self, floor=floor, rate_scales=rate_scales, travel=None, is_bound=False)

    def _mean_rate(self, lag: int) -> float:
        scales = self.rate_scales[:lag]
        return sum(scales) / len(scales) if scales else 0.0


def _stands_clear(kl: float, floor: float) -> bool:
    """The floor is known only roughly, so the drift must be as large as the floor itself."""
    return kl > 2 * floor + ROUNDING_KL
