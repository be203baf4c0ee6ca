"""The controller's answer. Every decision has a stable reason code and a message. A hold changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from controller.knobs import Knobs


@dataclass(frozen=True)
class Proposal:
    target: Knobs
    reason: str = ""
    message: str = ""
    predicted_gain: float | None = None
    """The predicted relative gain in goodput: 0.1 is 10% faster."""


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
