"""A run's step timings in a form that is the same for every framework. Importers produce these types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import fmean
from typing import Any, Literal

from trimtab.advise.advice import PHASES
from trimtab.records.bottleneck import verdict_on
from trimtab.records.time_shares import Shares

ON_POLICY_BELOW = 0.05
"""A mean staleness below this means that almost nothing was sampled ahead of the trainer."""
NOTICEABLE_SHARE = 0.05
"""A wait, or any other part of a step, matters from this share of it."""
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
    offload_s: float | None = None
    """The time to move a role off a shared GPU and back. It is in no phase."""
    longest_tokens: float | None = None
    own_samplers: bool = False
    """Whether the samplers have GPUs of their own. `diagnose` sets it from the run's mode."""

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
    def is_starved(self) -> bool:
        return self.waiting_s >= NOTICEABLE_SHARE * self.step_s

    @property
    def trainer_work_s(self) -> float:
        """The part of a step in which the trainer is neither waiting nor paused."""
        return self.step_s - self.waiting_s - self.paused_s

    @property
    def sampler_work_s(self) -> float | None:
        """How long dedicated samplers take over a batch, or None if unknown. They pause for sync and checkpoints."""
        awake_s = self.step_s - self.paused_s
        if self.takes_turns:
            return self.waiting_s  # nothing was sampled ahead, so the trainer's wait is the whole sampling time
        if self.batch_s is not None:
            return min(awake_s, max(self.waiting_s, self.batch_s))
        if self.sampler_idle_share is not None:
            return min(awake_s, max(self.waiting_s, self.step_s * (1 - self.sampler_idle_share)))
        return awake_s if self.is_starved else None

    @property
    def overlaps(self) -> bool:
        """Whether the samplers are known to work while the trainer does, and for how long."""
        return self.own_samplers and not self.takes_turns and self.sampler_work_s is not None

    def saved_s(self, phase: str) -> float:
        """How much shorter a step would be if this phase took no time. Faster training may only wait for longer."""
        if phase == "training" and self.overlaps:
            return min(self.training, self.step_s - self.paused_s - (self.sampler_work_s or 0.0))
        return self.seconds(phase)

    def speedup_without(self, saved_s: float) -> float | None:
        """None if that would leave no time at all."""
        left_s = self.step_s - saved_s
        return self.step_s / left_s if left_s > 1e-9 * self.step_s else None

    @property
    def bottleneck(self) -> str:
        """The one of `PHASES` that would shorten a step most, or `balanced`."""
        shares = {phase: self.saved_s(phase) / self.step_s for phase in PHASES}
        if not self.overlaps:
            return verdict_on(Shares(shares, samplers_idle=0.0)).code
        largest = max(shares, key=shares.__getitem__)
        return largest if shares[largest] >= NOTICEABLE_SHARE else "balanced"


def mean_step(steps: Sequence[Step]) -> Step:
    """The mean of each figure, so that the phases have their shares of the wall time. Steps must take some time."""
    means: dict[str, Any] = {}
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
    means["own_samplers"] = steps[0].own_samplers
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
    in_use: Mapping[str, str] = field(default_factory=dict)
    """The job's own settings, as far as its log shows them."""

    @property
    def shares_gpus(self) -> bool:
        """Whether the two roles are known to run on the same GPUs."""
        return self.mode in ("synchronous", "colocated")
