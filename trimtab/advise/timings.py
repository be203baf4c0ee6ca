"""A run's step timings in a form that is the same for every framework. Importers produce these types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Literal

from trimtab.advise.advice import PHASES
from trimtab.records.bottleneck import verdict_on
from trimtab.records.time_shares import Shares

ON_POLICY_BELOW = 0.05
"""A mean staleness below this means that almost nothing was sampled ahead of the trainer."""
OCCASIONAL = (*PHASES, "reward_in_wait", "validation_s")
"""The times that a step leaves out when it spends none."""

Mode = Literal["synchronous", "colocated", "asynchronous"]
"""How GPUs are shared. Only `asynchronous` has GPUs that only sample. `colocated` alternates, with partial rollouts."""
UNKNOWN_MODE = "Whether the samplers have GPUs of their own. Say so with --samplers N, or 0 for none."
"""What an importer lists as unknown if its log doesn't show the mode."""


@dataclass(frozen=True)
class Step:
    """One step's figures. Times are in seconds, and None means that the log doesn't have the figure.

    The times named in `PHASES` divide up the trainer's time, so no second is in two of them.
    """

    sampling: float
    """How long the trainer waited for samples, less the parts that went to the reward and the environment."""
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
    reward: float | None = None
    environment: float | None = None
    checkpoint: float | None = None
    reward_in_wait: float | None = None
    """The part of `reward` that ran with the rollouts. The trainer ran the rest itself."""
    batch_s: float | None = None
    """How long samplers with GPUs of their own took over a batch, whether or not the trainer waited for it."""
    batch_off_gpu_s: float | None = None
    """The part of `batch_s` that went to the reward and the environment, which more GPUs would not shorten."""
    validation_s: float | None = None

    def seconds(self, phase: str) -> float:
        return getattr(self, phase) or 0.0

    @property
    def sync_s(self) -> float:
        return self.seconds("weight_sync")

    @property
    def waiting_s(self) -> float:
        """The trainer's whole wait for samples, whatever held them up."""
        return self.sampling + self.seconds("environment") + (self.reward_in_wait or 0.0)

    @property
    def paused_s(self) -> float:
        """The time in which both roles are taken to stand still."""
        return self.sync_s + self.seconds("checkpoint")

    @property
    def timed_s(self) -> float:
        return sum(map(self.seconds, PHASES))

    @property
    def step_s(self) -> float:
        """The step's duration, at least the sum of its phases. Some frameworks log none, or leave the sync out."""
        return max(self.logged_s or 0.0, self.timed_s)

    @property
    def other_s(self) -> float:
        return self.step_s - self.timed_s

    @property
    def takes_turns(self) -> bool:
        return self.staleness is not None and self.staleness < ON_POLICY_BELOW

    @property
    def bottleneck(self) -> str:
        """One of `PHASES`, or `balanced`. Samplers count as busy unless a timer of their own shows them idle."""
        phases = {phase: self.seconds(phase) / self.step_s for phase in PHASES}
        samplers_idle = 0.0 if self.batch_s is None else 1 - self.batch_s / self.step_s
        return verdict_on(Shares(phases, samplers_idle)).code


def mean_step(steps: Sequence[Step]) -> Step:
    """The mean of each figure, so that the phases have their shares of the wall time. Steps must take some time."""
    means = {}
    for name in (each.name for each in fields(Step)):
        if known := [step for step in steps if getattr(step, name) is not None]:
            values = [getattr(step, name) for step in known]
            if name in OCCASIONAL:
                means[name] = sum(values) / len(steps)
            elif name == "sampler_idle_share":
                means[name] = fmean(values, weights=[step.step_s for step in known])
            else:
                means[name] = fmean(values)
    means["logged_s"] = fmean(step.step_s for step in steps)
    return Step(**means)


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
    warnings: list[str] = field(default_factory=list)

    @property
    def shares_gpus(self) -> bool:
        """Whether the two roles are known to run on the same GPUs."""
        return self.mode in ("synchronous", "colocated")
