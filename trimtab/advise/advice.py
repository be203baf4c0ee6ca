"""The types of the result of `advise`, which are the same for every kind of input."""

from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

PHASES = ("sampling", "training", "weight_sync", "reward", "environment", "checkpoint")


@dataclass(frozen=True)
class Advice:
    code: str
    change: str
    settings: tuple[str, ...]
    """The settings to change, in the framework's own names."""
    why: str
    """The evidence, and what the figures assume."""
    speedup: float | None = None
    """The predicted speed relative to the current speed. None if the input can't support a figure."""
    speedup_limit: float | None = None
    """The relative speed if the change removed all of the cost that it targets."""


@dataclass(frozen=True)
class Report:
    framework: str
    findings: list[str]
    advice: list[Advice]
    unknown: list[str]
    """What could not be determined from the input."""
    steps: int = 0
    bottleneck: str | None = None
    seconds: dict[str, float | None] = field(default_factory=lambda: dict.fromkeys(PHASES))
    details: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """Why the result may describe only part of the run."""

    def as_result(self) -> dict[str, Any]:
        result = asdict(self)
        details = result.pop("details")
        return result | details


@dataclass(frozen=True)
class Hints:
    """Facts from the command line that a log may not contain."""

    trainers: int | None = None
    samplers: int | None = None
    last_steps: int | None = None

    def latest(self, steps: list[T]) -> list[T]:
        """The steps that `--last` asks for."""
        return steps[-self.last_steps :] if self.last_steps else steps
