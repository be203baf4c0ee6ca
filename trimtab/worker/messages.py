"""What the driver and a slot's workers say to each other."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from controller.observation import DecodeReading
from sampler.rollout import Rollout

Order = tuple[str, Sequence[Any]]
"""A method of `SamplerHost`, and its arguments."""


class Setup(NamedTuple):
    version: str
    logs: Path
    token: Path
    """A file that the driver has just made. A node that doesn't see it doesn't share the run folder."""
    model: str
    weights: str
    """The model's folder on the driver's machine."""
    cpu_share: float | None
    hang_timeout_s: float


class Hello(NamedTuple):
    weights: str
    """The model's folder on this node."""
    gpus: str | None
    """As Ray set `CUDA_VISIBLE_DEVICES`."""


class Finished(NamedTuple):
    """A finished rollout, in the form that costs the driver least: one process takes in those of every sampler."""

    group_id: int
    number: int
    """Its index in the group."""
    text: str
    tokens: "array[int]"
    logprobs: "array[float]"
    versions: "array[int]"
    loss_mask: bytes

    @classmethod
    def of(cls, rollout: Rollout, text: str) -> "Finished":
        numbers = array("i", rollout.tokens), array("f", rollout.logprobs), array("i", rollout.versions)
        return cls(rollout.group_id, rollout.index, text, *numbers, bytes(rollout.loss_mask))


@dataclass
class Report:
    finished: list[Finished] = field(default_factory=list)
    decode: dict[int, DecodeReading] = field(default_factory=dict)
    """Summed by the power of two of the batch size."""
    discarded: int = 0
    load_s: float | None = None
    broadcast_failed: bool = False
    handed_over: list[Rollout] | None = None


def is_held_out(rollout: Rollout | Finished) -> bool:
    """An evaluation's rollouts belong to no group of the ledger."""
    return rollout.group_id < 0
