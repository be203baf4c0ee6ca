"""The signs that often run away before a collapse. Healthy runs show them too, so none is more than a warning."""

from dataclasses import dataclass, field, replace

from controller.observation import Observation
from controller.signals.average import Average
from controller.signals.drift import plausible
from controller.watchdog.thresholds import DIP, ENTROPY_FACTOR, FAR, LEAST_ENTROPY, LEAST_GAP, RECENT_STEPS


@dataclass(frozen=True)
class Sign:
    average: Average = field(default_factory=Average)
    lowest: float | None = None
    first: float = 0.0
    usual: float = 0.0
    """Its level when the reward last rose, or else its first."""

    def add(self, value: float | None, step: int, least: float = 0.0) -> "Sign":
        if value is None:
            return self
        if self.average.samples:  # one spike is no runaway
            value = min(value, FAR * max(self.mean, least))
        average = self.average.add(value, step, RECENT_STEPS)
        lowest = average.mean if self.lowest is None else min(self.lowest, average.mean)
        if average.samples > RECENT_STEPS:
            return Sign(average, lowest, self.first, self.usual)
        first = max(self.first, average.mean)
        return Sign(average, lowest, first, usual=first)

    @property
    def mean(self) -> float:
        return self.average.mean

    def is_rising(self, least: float = 0.0) -> bool:
        """Whether it is clearly above its lowest, which is far short of a runaway."""
        return self.lowest is not None and (1 - DIP) * self.mean > max(self.lowest, least)

    def rise_in_words(self, name: str) -> str:
        return f"{name} rose from {self.usual:.2g} to {self.mean:.2g}"


@dataclass(frozen=True)
class Vitals:
    entropy: Sign = field(default_factory=Sign)
    grad_norm: Sign = field(default_factory=Sign)
    gap: Sign = field(default_factory=Sign)
    """The KL between sampler and trainer for the same weights."""

    def observe(self, observation: Observation) -> "Vitals":
        trainer = observation.trainer
        _, at_lag_0 = trainer.kl_by_lag.get(0, (0, None))
        gap = plausible(at_lag_0 if trainer.update_kl is None else trainer.update_kl_floor)
        norm = trainer.grad_norm or 0.0
        has_gradient = 0 < norm < float("inf") and observation.taught  # a KL term alone gives a far smaller one
        return replace(
            self.with_entropy(trainer.entropy, observation.step),
            grad_norm=self.grad_norm.add(norm if has_gradient else None, observation.step),
            gap=self.gap.add(gap, observation.step, LEAST_GAP),
        )

    def with_entropy(self, nats: float | None, step: int) -> "Vitals":
        if nats == 0 and not self.entropy.average.samples:  # a loop that doesn't measure it may log 0
            return self
        return replace(self, entropy=self.entropy.add(plausible(nats), step, LEAST_ENTROPY))

    def excused(self) -> "Vitals":
        """Take the present levels as the usual ones."""
        return Vitals(*(replace(sign, usual=sign.mean) for sign in (self.entropy, self.grad_norm, self.gap)))

    def restarted(self) -> "Vitals":
        """Take them as the first ones too."""
        return replace(self.excused(), entropy=replace(self.entropy, first=self.entropy.mean, usual=self.entropy.mean))

    @property
    def entropy_exploded(self) -> bool:
        """Healthy runs often win back entropy that they had lost, so the smaller factor is of its first level too."""
        usual = max(self.entropy.usual, LEAST_ENTROPY)
        return self.entropy.mean > min(FAR * usual, ENTROPY_FACTOR * max(usual, self.entropy.first))

    def runaways(self) -> dict[str, str]:
        """What was measured, for each sign that has run away."""
        found = {}
        if self.entropy_exploded:
            found["entropy"] = self.entropy.rise_in_words("the entropy")
        if self.grad_norm.mean > FAR * self.grad_norm.usual:
            found["grad_norm"] = self.grad_norm.rise_in_words("the gradient's norm")
        if self.gap.mean > FAR * max(self.gap.usual, LEAST_GAP):
            found["gap"] = self.gap.rise_in_words("the KL between sampler and trainer at lag 0")
        return found
