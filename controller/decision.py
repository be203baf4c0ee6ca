"""The controller's answer. Every decision has a stable reason code and a message. A hold changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from controller.knobs import Knobs

Alarm = Literal["warning", "collapse"]
Plateau = Literal["stalled", "solved"]


@dataclass(frozen=True)
class Change:
    """What a rule wants. The gains are relative: 0.1 is 10% faster."""

    target: Knobs
    reason: str = ""
    message: str = ""
    predicted_gain: float | None = None
    sure_gain: float | None = None
    """The gain at the worse end of the estimates' intervals, which is what the gate counts."""
    pause_s: float = 0.0
    """How long training would stand still."""
    slots: int | None = None
    episodes: int | None = None
    guard: str | None = None
    """The guard that blocks the change, or that has cut it."""
    heading: str = ""
    """Changes with one heading share an account at the gate. By default it is the reason."""
    figures: Mapping[str, Any] = field(default_factory=dict)
    """What the change rests on, for `Decision.inputs`."""

    @property
    def kind(self) -> str:
        return self.heading or self.reason

    @property
    def is_blocked(self) -> bool:
        return self.guard == "payback"


class RateChange(NamedTuple):
    """A new target for the learning rate. Both values are multiples of the job's rate."""

    before: float
    after: float
    message: str
    predicted_gain: float | None = None


class Check(NamedTuple):
    """What followed a change. The gains are relative: 0.1 is 10% faster."""

    step: int
    """The step of the change."""
    predicted_gain: float
    measured_gain: float | None
    """None if the steps before and after the change can't be compared."""
    message: str
    low: float | None = None
    high: float | None = None
    """The ends of the measured gain's interval."""
    verdict: str = "unclear"
    """`helped`, `hurt` or `unclear`."""
    measure: str | None = None
    """`gain` for the gain in reward a second, or `pace` for the tokens trained a second."""


@dataclass(frozen=True)
class Decision:
    step: int
    reason: str
    message: str
    before: Knobs
    after: Knobs
    learning_rate_scale: float = 1.0
    """The multiple of the job's learning rate to use from now on."""
    predicted_gain: float | None = None
    guard: str | None = None
    """The code of the guard that blocked the proposal, or that applied only part of it."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    rate_change: RateChange | None = None
    check: Check | None = None
    warning: str | None = None
    """Something that the user should know, and that no knob can mend."""
    roll_back_to: int | None = None
    """If set, the run has collapsed, and should go back to its state at this step or an earlier one."""
    episodes: int | None = None
    """With an environment, how many episodes may be in flight from now on."""
    slots: int | None = None
    """If set, the run should give slots back or take them again, so as to have this many."""
    alarm: Alarm | None = None
    """The watchdog's alarm, for as long as the state lasts."""
    alarm_cause: str | None = None
    """The measurements behind that alarm."""
    plateau: Plateau | None = None
    """Set for as long as the run has stopped learning. It is no alarm."""
