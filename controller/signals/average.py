"""An exponential moving average that knows its age and its sample count. A missing reading is skipped, not zero."""

import math
from typing import NamedTuple

WILD_FACTOR = 8.0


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

    def tamed(self, value: float | None, size: float = 0.0) -> float | None:
        """Clip an outlier to a few times the usual size. If such readings last, the average still reaches them."""
        usual = max(math.hypot(self.mean, math.sqrt(self.variance)), size)
        if value is None or not usual or not self.samples or not math.isfinite(value):
            return value
        return min(max(value, -WILD_FACTOR * usual), WILD_FACTOR * usual)

    def otherwise(self, default: float) -> float:
        return self.mean if self.samples else default

    @property
    def standard_error(self) -> float:
        effective_samples = self.weight**2 / self.squared_weight if self.samples else 0
        return math.sqrt(self.variance / (effective_samples - 1)) if effective_samples > 1 else math.inf
