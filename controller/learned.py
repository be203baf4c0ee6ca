"""The sections of a policy that carry what earlier runs found: where to start, and what that was learned on."""

import math
from typing import Annotated, Self

from pydantic import Field

from controller.knobs import Knob, given_knobs
from controller.model.costs import UNMEASURED_FACTOR, Costs
from controller.model.latency import LatencyCurve
from controller.section import LARGEST, Section
from controller.setting import Setting

Amount = Annotated[float, Field(ge=0, le=LARGEST)]
LOWEST_SCALE = 1e-6
HIGHEST_SCALE = 1e6


class WarmStart(Section):
    trainers: int | None = Field(None, ge=1, le=LARGEST, description="Replaces the job's `start.trainers`")
    batch_groups: int | None = Field(None, ge=1, le=2**20, description="Replaces the job's `start.batch_groups`")
    max_staleness: int | None = Field(None, ge=0, description="Replaces the job's `start.max_staleness`")
    concurrency: int | None = Field(None, ge=1, description="Replaces the job's `start.concurrency`")
    lending: bool | None = Field(None, description="Start with lending on")
    rate_scale: float | None = Field(
        None, ge=LOWEST_SCALE, le=HIGHEST_SCALE, description="Multiplies the job's learning rate"
    )

    @property
    def knobs(self) -> dict[Knob, int]:
        return given_knobs(self)


class FittedCosts(Section):
    """`Costs` as a file stores them. The cost of lending or of a role move is absent if no run has paid it."""

    decode_base_s: float = Field(gt=0, le=LARGEST)
    decode_sequence_s: Amount
    decode_kv_token_s: Amount
    prefill_token_s: Amount
    train_base_s: Amount
    train_sharding_s: Amount
    train_token_s: float = Field(gt=0, le=LARGEST)
    load_s: Amount
    lend_s: Amount | None = None
    move_s: Amount | None = None

    @classmethod
    def of(cls, costs: Costs, unmeasured: set[str]) -> Self:
        curve = costs.latency
        values = vars(costs) | {
            "decode_base_s": curve.base_s,
            "decode_sequence_s": curve.per_sequence_s,
            "decode_kv_token_s": curve.per_kv_token_s,
        }
        return cls(**{key: float(f"{values[key]:.4g}") for key in cls.model_fields if key not in unmeasured})

    def costs(self) -> Costs:
        guess_s = UNMEASURED_FACTOR * self.load_s
        return Costs(
            latency=LatencyCurve(self.decode_base_s, self.decode_sequence_s, self.decode_kv_token_s),
            prefill_token_s=self.prefill_token_s,
            kv_capacity_tokens=math.inf,
            train_base_s=self.train_base_s,
            train_token_s=self.train_token_s,
            train_sharding_s=self.train_sharding_s,
            load_s=self.load_s,
            lend_s=UNMEASURED_FACTOR * guess_s if self.lend_s is None else self.lend_s,
            move_s=guess_s if self.move_s is None else self.move_s,
        )


class Learned(Setting):
    noise_groups: float | None = Field(
        None, gt=0, le=LARGEST, description="The gradient noise scale, which scales the rate for another batch size"
    )
    highest_rate: float | None = Field(None, gt=0, description="A larger batch never scales the rate above this")
    costs: FittedCosts | None = None
    sources: dict[str, str] = Field({}, description="The source of each learned key")

    def moved_to(self, setting: Setting) -> Self:
        return self.model_copy(update={key: getattr(setting, key) for key in Setting.model_fields})
