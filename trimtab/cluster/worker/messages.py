"""The values that pass between the driver and a slot's workers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NewType

from controller.observation import DecodeReading
from sampler.rollout import Rollout

Later = NewType("Later", int)
"""Names work that a trainer rank is doing in the background. `Worker.trainer_result` gives its result."""


class Setup(NamedTuple):
    """What the driver tells each new worker about the run."""

    version: str
    logs: Path
    shared_file: Path
    """A file that the driver has just made. A node that can't see it doesn't share the run folder."""
    model: str
    weights: str
    """The model's folder on the driver's machine."""
    cpu_share: float | None
    hang_timeout_s: float
    most_threads: int = 1
    """The most cores that a CPU slot may use while the others leave them idle."""
    fixed_threads: int | None = None
    """The threads that it uses whatever is idle, if the run must repeat exactly. Their number changes its rounding."""
    files: tuple[str, ...] = ()
    """The files in `weights`. A node has the model only if it has them all, as the hub makes the folder first."""
    environment: tuple[tuple[str, str], ...] = ()
    """Variables of the driver's that a worker takes on, unless its node sets them too."""


class NodeInfo(NamedTuple):
    """What a new worker answers about its node."""

    weights: str
    """The model's folder on this node."""
    gpus: str | None
    """The value that Ray gave `CUDA_VISIBLE_DEVICES`."""
    id: str


class Call(NamedTuple):
    """A method of `SamplerRole` or `TrainerRole`, with its arguments. The clients that make one check its types."""

    method: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


@dataclass
class Report:
    """What a sampler has done since the driver last asked."""

    finished: list[Rollout] = field(default_factory=list)
    decode: dict[int, DecodeReading] = field(default_factory=dict)
    """The engine's steps, summed by the power of two of their batch size."""
    kv_tokens: int | None = None
    """What the running rollouts held after the engine's last step, if it has taken one."""
    discarded: int = 0
    load_s: float | None = None
    """How long a weight load took, if one has ended."""
    broadcast_failed: bool = False
    handed_over: list[Rollout] | None = None
    """The unfinished rollouts, if the engine has been released."""


def is_held_out(rollout: Rollout) -> bool:
    """Return whether the rollout belongs to an evaluation. Those have negative group ids, outside the ledger."""
    return rollout.group_id < 0
