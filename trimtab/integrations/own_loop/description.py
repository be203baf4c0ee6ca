"""What a user says of their loop, and the limits and the policy that follow from it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from controller.knobs import KNOBS, MOMENTUM, Knob, Knobs, Limits
from controller.policy import Policy
from controller.section import LARGEST, Section
from controller.setting import Setting, scale_limit
from trimtab.config.rate_checks import check_rate_ceiling

STALENESS_CEILING = 8
MAX_CONCURRENCY = 512
KL_SHARE = 0.25
"""The share of the policy's KL budget that a loop gets which can't undo a collapse. It halves the rate."""


class Loop(Section):
    """`Controller` documents these."""

    knobs: dict[Knob, int]
    fixed: dict[Knob, int] = Field(default_factory=dict)
    bounds: dict[Knob, list[int]] = Field(default_factory=dict)
    group_size: int = Field(1, ge=1, le=LARGEST)
    batch_multiple: int = Field(1, ge=1, le=2**20)
    minibatches: int = Field(1, ge=1, le=2**20)
    slots: int | None = Field(None, ge=1, le=2**16)
    learning_rate: float = Field(1.0, gt=0)
    max_learning_rate: float | None = Field(None, gt=0)
    name: str = Field("your loop", min_length=1)
    advise_only: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        values = self.knobs | self.fixed
        if both := self.knobs.keys() & self.fixed.keys():
            raise ValueError(f"{min(both)} is in both knobs and fixed")
        check_rate_ceiling(self.learning_rate, self.max_learning_rate)
        if "batch_groups" not in values:
            raise ValueError("batch_groups must be in knobs, or in fixed if your loop can't change it")
        if values["batch_groups"] % self.batch_multiple:
            raise ValueError(f"batch_groups is {values['batch_groups']}, which is no multiple of {self.batch_multiple}")
        if "trainers" in values and not (self.slots and "max_staleness" in values):
            raise ValueError(
                "trainers needs slots, the GPUs of both roles together, and max_staleness in knobs or fixed"
            )
        if "lending" in self.knobs and "trainers" not in values:
            raise ValueError("lending needs trainers in knobs or fixed")
        for knob, ends in self.bounds.items():
            if knob not in self.knobs or len(ends) != 2 or not ends[0] <= self.knobs[knob] <= ends[1]:
                raise ValueError(
                    f"bounds gives {knob} {ends}, but should give a knob a low and a high end around its start"
                )
        for knob, value in self.start.differences(self.limits.made_workable(self.start)).items():
            raise ValueError(f"{knob} is {self.start.get(knob)}, but the nearest value that could work is {value}")
        return self

    @property
    def max_rate_scale(self) -> float | None:
        return scale_limit(self.learning_rate, self.max_learning_rate)

    @property
    def overlapped(self) -> bool:
        return (
            "max_staleness" in self.knobs
            or bool(self.fixed.get("max_staleness"))
            or "trainers" in self.knobs | self.fixed
        )

    @property
    def start(self) -> Knobs:
        """A loop that doesn't say how its GPUs are split counts as one slot, or with overlap as one for each role."""
        lending = 0 if self.overlapped else 1
        least = Knobs(trainers=1, batch_groups=1, max_staleness=0, concurrency=1, lending=lending)
        return least.changed(self.knobs | self.fixed)

    @property
    def limits(self) -> Limits:
        def highest(knob: Knob, usual: int) -> int:
            return self.bounds[knob][1] if knob in self.bounds else max(usual, self.start.get(knob))

        slots = 2 if self.overlapped else 1
        if self.slots and "trainers" in self.knobs | self.fixed:
            slots = self.slots
        return Limits(
            slots=slots,
            min_trainers=1,
            staleness_ceiling=highest("max_staleness", STALENESS_CEILING),
            max_concurrency=highest("concurrency", MAX_CONCURRENCY),
            group_size=self.group_size,
            max_tokens=LARGEST,
            batch_multiple=self.batch_multiple,
            momentum=MOMENTUM**self.minibatches,
        )

    @property
    def setting(self) -> Setting:
        batch_groups = self.start.batch_groups
        return Setting(
            model=self.name, slots=self.limits.slots, learning_rate=self.learning_rate, batch_groups=batch_groups
        )

    def fitted(self, policy: Policy) -> Policy:
        """Leave of a policy only what this loop can obey. It can't go back to a checkpoint when it is told to."""
        kl_budget = policy.learning_rate.kl_budget * KL_SHARE
        sections = policy.changed({"collapse.max_rollbacks": 0, "learning_rate.kl_budget": kl_budget}).model_dump()
        for knob in KNOBS:
            section = sections[knob]
            moves = knob in self.knobs
            if knob in self.bounds and knob != "lending":
                low, high = self.bounds[knob]
                for end, ours in (("min", low), ("max", high)):
                    asked = ours if section[end] is None else section[end]
                    section[end] = min(max(asked, low), high)
            if not moves or (self.advise_only and section["mode"] == "pinned"):
                lends = {"use": "when_starved"} if knob == "lending" and self.start.lending else {}
                sections[knob] = {"mode": "pinned", **lends}
            elif self.advise_only:
                section["mode"] = "advise"
            if not moves or self.advise_only:
                sections["start"][knob] = None
                sections["script"] = [move | {knob: None} for move in sections["script"]]
        return Policy.model_validate(sections)


class LoopFile(Section):
    """The `job.toml` in the run folder of such a loop."""

    format_version: Literal[1] = 1
    loop: Loop
