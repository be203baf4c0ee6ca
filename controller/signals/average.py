"""An exponential moving average that knows its age and its sample count. A missing reading is skipped, not zero."""

import math
from typing import NamedTuple

from controller.knobs import clamp

OUTLIER_FACTOR = 8.0
"""A reading is an outlier beyond this multiple of the usual size."""
PRIOR_READINGS = 3
"""A guess at the variance counts as this many readings."""
NORMAL_QUANTILE = 1.28
"""Intervals are 80% intervals: the truth lies beyond either end once in ten times."""
STEP_SCATTER = 0.5
"""A lone timing may be off by this share, and the mean of `n` by this over `n`, however well they agree."""


class Average(NamedTuple):
    mean: float = 0.0
    variance: float = 0.0
    weight: float = 0.0
    squared_weight: float = 0.0
    samples: int = 0
    step: int = 0
    """The step of the newest reading."""

    def add(self, value: float | None, step: int, half_life_steps: float, weight: float = 1.0) -> "Average":
        if value is None or not abs(value) < 1e100:
            return self
        kept = 0.5 ** (max(0, step - self.step) / half_life_steps)
        total = self.weight * kept + weight
        mean = self.mean + (value - self.mean) * weight / total
        variance = self.variance + ((value - self.mean) * (value - mean) - self.variance) * weight / total
        squared_weight = self.squared_weight * kept**2 + weight**2
        return Average(mean, max(0.0, variance), total, squared_weight, self.samples + 1, step)

    def faded(self, kept: float) -> "Average":
        """Let the readings so far keep only this share of their weight."""
        return self._replace(weight=self.weight * kept, squared_weight=self.squared_weight * kept**2)

    def clipped(self, value: float | None, size: float = 0.0) -> float | None:
        """Clip an outlier to a few times the usual size. If such readings last, the average still reaches them."""
        usual = max(math.hypot(self.mean, math.sqrt(self.variance)), size)
        if value is None or not usual or not self.samples or not math.isfinite(value):
            return value
        return clamp(value, -OUTLIER_FACTOR * usual, OUTLIER_FACTOR * usual)

    def mean_or(self, default: float) -> float:
        return self.mean if self.samples else default

    @property
    def effective_samples(self) -> float:
        return self.weight**2 / self.squared_weight if self.samples else 0

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance / (self.effective_samples - 1)) if self.effective_samples > 1 else math.inf

    @property
    def relative_margin(self) -> float:
        """Half the width of the interval of a mean of timings, as a share of the mean."""
        return math.hypot(self.margin(0.0) / self.mean, STEP_SCATTER / self.samples)

    def margin(self, expected_variance: float) -> float:
        """Half the width of the mean's interval. `expected_variance` is a guess at a reading's variance.

        The guess counts as a few readings, so one reading has an interval, and two that agree by chance aren't sure.
        """
        count = self.effective_samples
        freedom = count - 1 + PRIOR_READINGS
        variance = (count * self.variance + PRIOR_READINGS * expected_variance) / freedom
        return student(NORMAL_QUANTILE, freedom) * math.sqrt(variance / count)


def student(normal_quantile: float, freedom: float) -> float:
    """About the quantile of Student's t that matches a normal one. With few degrees of freedom it is a little high."""
    return math.sqrt(freedom * math.expm1(normal_quantile**2 / (freedom - 0.5)))
