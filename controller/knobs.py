"""The knobs, which are the five numbers that the controller sets, and the limits that no policy may cross."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar, get_args

Knob = Literal["trainers", "batch_groups", "max_staleness", "concurrency", "lending"]
KNOBS: tuple[Knob, ...] = get_args(Knob)

MOMENTUM = 0.9
"""Adam's usual first beta."""

Scalar = TypeVar("Scalar", int, float)


def clamp(value: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """The value, moved into the range. If the ends cross, `high` wins."""
    return min(max(value, low), high)


def direction(before: int, after: int) -> int:
    """1 for a rise, -1 for a fall, and 0 for no change."""
    return clamp(after - before, -1, 1)


def given_knobs(section: object) -> dict[Knob, int]:
    """The knobs that a section of a policy sets. The others are None there."""
    values = {knob: getattr(section, knob) for knob in KNOBS}
    return {knob: int(value) for knob, value in values.items() if value is not None}


class Knobs(NamedTuple):
    """The trainer slots, the batch size, the staleness limit, the rollouts that a sampler runs at once, and lending."""

    trainers: int
    batch_groups: int
    max_staleness: int
    concurrency: int
    lending: int = 0
    """1 if trainer slots sample while the trainer waits for a batch. It must be 1 when every slot is a trainer."""

    def get(self, knob: Knob) -> int:
        return self[KNOBS.index(knob)]

    def changed(self, values: dict[Knob, int]) -> "Knobs":
        return Knobs(*(values.get(knob, self.get(knob)) for knob in KNOBS))

    def differences(self, other: "Knobs") -> dict[Knob, int]:
        """The knobs on which `other` differs from this one, with the values of `other`."""
        return {knob: other.get(knob) for knob in KNOBS if other.get(knob) != self.get(knob)}


@dataclass(frozen=True)
class Limits:
    """What the job and the hardware allow."""

    slots: int
    min_trainers: int
    staleness_ceiling: int
    max_concurrency: int
    group_size: int
    max_tokens: int
    kv_capacity_tokens: int | None = None
    reward_workers: int | None = None
    """How many groups can be scored at once, if there is a limit."""
    replaces_equal: bool = False
    """Whether groups with equal rewards are left out of the count that `batch_groups` gives."""
    max_episodes: int | None = None
    """The most episodes that may be in flight, if the job has an environment."""
    batch_multiple: int = 1
    momentum: float = MOMENTUM
    """Adam's first beta."""

    def bounds(self, knob: Knob) -> tuple[int, int]:
        return {
            "trainers": (self.min_trainers, self.slots),
            "batch_groups": (self.batch_multiple, 2**20),
            "max_staleness": (0, self.staleness_ceiling),
            "concurrency": (1, self.max_concurrency),
            "lending": (0, 1),
        }[knob]

    def made_workable(self, knobs: Knobs) -> Knobs:
        """Clamp the knobs to their bounds, and make sure that some slot samples: a sampler, or else a lent trainer."""
        knobs = Knobs(*(clamp(knobs.get(knob), *self.bounds(knob)) for knob in KNOBS))
        knobs = knobs._replace(batch_groups=knobs.batch_groups - knobs.batch_groups % self.batch_multiple)
        if knobs.trainers < self.slots or knobs.lending:
            return knobs
        if self.slots > self.min_trainers:
            return knobs._replace(trainers=self.slots - 1)
        return knobs._replace(lending=1)
