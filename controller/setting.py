"""What a policy's findings are matched against, and the limit that a job puts on its multiples of the rate."""

import math

from pydantic import Field

from controller.section import LARGEST, Section


class Setting(Section):
    """What a run trains and what it runs on, as far as that decides whether another run's findings apply to it."""

    model: str = Field(description="The last part of the model's name, with its LoRA rank")
    architecture: str | None = Field(None, description="The model's type and sizes")
    hardware: str | None = Field(None, description="The kind of slot, the engine and the dtype")
    slots: int = Field(ge=1, le=LARGEST, description="The number of slots")
    learning_rate: float = Field(gt=0, description="The job's learning rate that `start.rate_scale` multiplies")
    batch_groups: int = Field(ge=1, le=2**20, description="The batch size that the scaled rate is right for")

    def has_model_of(self, other: "Setting") -> bool:
        return self.model == other.model and _agree(self.architecture, other.architecture)

    def has_hardware_of(self, other: "Setting") -> bool:
        return _agree(self.hardware, other.hardware)


def _agree(one: str | None, other: str | None) -> bool:
    """What is unknown agrees with anything."""
    return one is None or other is None or one == other


def scale_limit(learning_rate: float, max_learning_rate: float | None) -> float | None:
    """The highest multiple of a rate that doesn't exceed `max_learning_rate`, even by rounding."""
    if max_learning_rate is None:
        return None
    scale = max_learning_rate / learning_rate
    return scale if scale * learning_rate <= max_learning_rate else math.nextafter(scale, 0)
