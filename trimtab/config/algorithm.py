"""The job's `[algorithm]` section. A preset is only a set of values for its other keys."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from controller.section import Section
from trainer.advantages import ADVANTAGES

LOSSES = ("trust_region", "clip", "cispo")
OVERLONG_SHARE = 0.2

BASE: dict[str, Any] = {
    "advantage": "centered",
    "loss": "trust_region",
    "ratio": "token",
    "ratio_against": "sampler",
    "clip_low": 0.2,
    "clip_high": 0.2,
    "aggregation": "tokens",
    "equal_rewards": "keep",
    "overlong": "keep",
    "overlong_penalty": 1.0,
}
GRPO = {"advantage": "standardized", "loss": "clip", "aggregation": "sequences"}
PRESETS: dict[str, dict[str, Any]] = {
    "trimtab": {},
    "grpo": GRPO,
    "dapo": GRPO | {"clip_high": 0.28, "aggregation": "tokens", "equal_rewards": "replace", "overlong": "penalize"},
    "dr_grpo": {"loss": "clip", "aggregation": "max_tokens"},
    "gspo": GRPO | {"ratio": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": GRPO | {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, "aggregation": "tokens"},
    "rloo": GRPO | {"advantage": "leave_one_out", "ratio": "sequence"},
}
"""A run folder's job names only its preset, so a preset's values must never change."""
READ_BY = {
    "ratio": ("loss", ("clip", "cispo")),
    "clip_low": ("loss", ("clip", "cispo")),
    "clip_high": ("loss", ("clip", "cispo")),
    "ratio_against": ("loss", ("clip", "cispo")),
    "dual_clip": ("loss", ("clip",)),
    "overlong_tokens": ("overlong", ("penalize",)),
    "overlong_penalty": ("overlong", ("penalize",)),
}
"""Each of these keys has an effect only if another key has one of some values."""


class Algorithm(Section):
    preset: Literal["trimtab", "grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo"] = Field(
        "trimtab", description="The recipe that fills in this section's other keys"
    )
    advantage: str | None = Field(None, description="centered, standardized, leave_one_out, or `FILE.py:FUNCTION`")
    loss: str | None = Field(None, description="trust_region, clip, cispo, or `FILE.py:FUNCTION`")
    ratio: Literal["token", "sequence_mean", "sequence"] | None = Field(
        None,
        description="token, or per response: sequence_mean (geometric mean) or sequence (product)",
    )
    ratio_against: Literal["sampler", "trainer"] | None = Field(
        None, description="The ratio's denominator: sampler, or trainer with a capped weight for lag"
    )
    clip_low: float | None = Field(None, ge=0, le=1, description="Clip the ratio at 1 minus this")
    clip_high: float | None = Field(None, ge=0, le=1e6, description="Clip the ratio at 1 plus this")
    dual_clip: float | None = Field(None, gt=1, description="A negative advantage gives no gradient beyond this ratio")
    aggregation: Literal["tokens", "sequences", "max_tokens"] | None = Field(
        None, description="Average over all tokens, within sequences first, or over max_tokens per response"
    )
    equal_rewards: Literal["keep", "replace"] | None = Field(
        None, description="keep, or replace groups of equal rewards in the batch"
    )
    overlong: Literal["keep", "mask", "penalize"] | None = Field(
        None, description="keep, mask cut-off responses in the loss, or penalize rewards near the limit"
    )
    overlong_tokens: int | None = Field(
        None, ge=1, description="The penalty rises over this many last tokens; by default a fifth of the limit"
    )
    overlong_penalty: float | None = Field(None, ge=0, description="The penalty at `rollout.max_tokens`; by default 1")
    kl_coef: float = Field(0.0, ge=0, description="The weight of the KL divergence from `model.name`")
    kl_weighted: bool = Field(True, description="Multiply the KL term by the ratio, as TRL does and verl doesn't")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        values = self._values()
        for key, names in (("advantage", tuple(ADVANTAGES)), ("loss", LOSSES)):
            if values[key] not in names and not values[key].rpartition(":")[0].endswith(".py"):
                raise ValueError(f"{key} is {values[key]!r}; choose from {', '.join(names)}, or give FILE.py:FUNCTION")
        for key, (other, readers) in READ_BY.items():
            if getattr(self, key) is not None and values[other] not in readers and ":" not in values[other]:
                raise ValueError(
                    f"{key} has no effect, because {other} is {values[other]!r}; remove it, or choose a preset or a "
                    f"value that makes {other} {' or '.join(map(repr, readers))}"
                )
        clips = {"clip_low", "clip_high", "dual_clip"} & self._given().keys()
        if self.ratio_against == "trainer" and clips:
            raise ValueError(
                f'{min(clips)} has no effect, as ratio_against = "trainer" makes every ratio 1; remove one'
            )
        return self

    def resolved(self) -> Self:
        """This section with the preset's values filled in."""
        return self.model_copy(update=self._values())

    @property
    def needs_every_group(self) -> bool:
        """Whether a group can have a gradient although all of its advantages are zero."""
        return bool(self.kl_coef) or self._values()["loss"] not in LOSSES

    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def _values(self) -> dict[str, Any]:
        return BASE | PRESETS[self.preset] | self._given()
