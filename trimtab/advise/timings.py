"""A run's step timings in a form that is the same for every framework. Importers produce these types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import median
from typing import Literal

BALANCED_BELOW = 0.1
"""The share of a step that waiting and sync may take in a balanced run."""

Mode = Literal["synchronous", "colocated", "asynchronous"]
"""How GPUs are shared. Only `asynchronous` has GPUs that only sample. `colocated` alternates, with partial rollouts."""


@dataclass(frozen=True)
class Step:
    """One step's figures. Times are in seconds, and None means that the log doesn't have the figure."""

    sampling: float
    """How long the trainer waited for samples."""
    training: float
    weight_sync: float | None = None
    logged_s: float | None = None
    """The framework's own time for the step, without validation."""
    sampler_idle_share: float | None = None
    staleness: float | None = None
    dropped: float | None = None
    """The number of samples dropped as too stale."""
    seat_share: float | None = None
    """The mean response length over the longest: the share of seats in use while one batch is generated to its end."""

    @property
    def sync_s(self) -> float:
        return self.weight_sync or 0.0

    @property
    def step_s(self) -> float:
        """The step's duration, at least the sum of its phases. Some frameworks log none, or leave the sync out."""
        return max(self.logged_s or 0.0, self.sampling + self.training + self.sync_s)

    @property
    def other_s(self) -> float:
        return self.step_s - (self.sampling + self.training + self.sync_s)

    @property
    def bottleneck(self) -> str:
        if self.sampling + self.sync_s < BALANCED_BELOW * self.step_s:
            return "balanced"
        phases = {"sampling": self.sampling, "training": self.training, "weight_sync": self.sync_s}
        return max(phases, key=phases.__getitem__)


def typical(steps: Sequence[Step]) -> Step:
    """The median of each figure, over the steps that have it."""
    columns = {each.name: [getattr(step, each.name) for step in steps] for each in fields(Step)}
    known = {name: [value for value in column if value is not None] for name, column in columns.items()}
    return Step(**{name: median(values) for name, values in known.items() if values})


@dataclass(frozen=True)
class Run:
    framework: str
    steps: list[Step]
    mode: Mode | None
    settings: Mapping[str, tuple[str, ...]]
    """This framework's settings for each advice code. A code that is left out is never advised."""
    trainers: int | None = None
    samplers: int | None = None
    unknown: list[str] = field(default_factory=list)
