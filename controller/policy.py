"""The schema of a policy file, which holds every number worth tuning."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from controller.knobs import KNOBS, Knob, Knobs, Limits


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Tunable:
    """Marks a number that tuning may choose, from this range.

    Limits that exist for safety have no mark: a score can't see the harm that they prevent.
    """

    low: float
    high: float


Mode = Literal["auto", "advise", "pinned"]
MODES = "auto moves it, advise only logs what auto would do, pinned holds it"


class KnobPolicy(Section):
    mode: Mode = Field("auto", description=MODES)
    value: int | None = Field(None, ge=0, description="What a pinned knob is held at; by default where it stands")
    min: int | None = Field(None, ge=0, description="The controller goes no lower")
    max: int | None = Field(None, ge=0, description="The controller goes no higher")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        if self.value is not None and self.mode != "pinned":
            raise ValueError('value needs mode = "pinned"; a starting value goes under [start] in the job')
        return self


class LendingPolicy(Section):
    mode: Mode = Field("auto", description=MODES)
    use: Literal["never", "when_starved", "always"] = Field(
        "never",
        description="When pinned: trainers never sample, sample when starved, or always, with every slot training",
    )
    payback_factor: Annotated[float, Tunable(0.1, 10)] = Field(
        2.0, ge=0, description="Lend for a wait of at least this multiple of lending's cost"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.use != "never" and self.mode != "pinned":
            raise ValueError('use needs mode = "pinned"')
        return self


class Batching(Section):
    pool_batches: int = Field(
        0, ge=0, description="Length-aware batches: admit this many batches' prompts at a time; 0 admits steadily"
    )
    at_update: Literal["continue", "restart"] = Field(
        "continue", description="A pool's untrained rollouts go on (partial), or start again (fully on-policy)"
    )

    @property
    def restarts(self) -> bool:
        return self.at_update == "restart" and self.pool_batches > 0


class Estimation(Section):
    half_life_steps: Annotated[float, Tunable(1, 30)] = Field(
        3.0, gt=0, description="Speeds and lengths lose half their weight in this time"
    )
    shape_half_life_steps: Annotated[float, Tunable(10, 200)] = Field(
        150.0, gt=0, description="The same for the shapes of the cost curves"
    )
    noise_half_life_steps: Annotated[float, Tunable(5, 100)] = Field(
        60.0, gt=0, description="The same for gradient noise and ESS against lag"
    )
    min_samples: Annotated[int, Tunable(1, 6)] = Field(
        2, ge=1, description="A signal with fewer readings counts as missing"
    )
    max_age_steps: int = Field(20, ge=1, description="A signal with no reading for this long counts as missing")


class Planner(Section):
    every_steps: Annotated[int, Tunable(2, 16)] = Field(
        4, ge=1, description="Plan this often, and every step while a change is in the making"
    )
    explore_every_steps: Annotated[int, Tunable(10, 120)] = Field(
        30, ge=1, description="Search all layouts this often; else only those nearby"
    )
    staleness_tolerance: Annotated[float, Tunable(0.001, 0.05)] = Field(
        0.01, ge=0, lt=1, description="Take the smallest limit this close to the best"
    )
    bias_per_lag: Annotated[float, Tunable(0.001, 0.04)] = Field(
        0.005, ge=0, description="Progress assumed lost to bias, for each step of mean lag"
    )
    probe_share: Annotated[float, Tunable(0.05, 0.5)] = Field(
        0.2, ge=0, lt=1, description="How far a probe moves concurrency; 0 never probes"
    )
    probe_after_steps: Annotated[int, Tunable(4, 60)] = Field(
        12, ge=1, description="Probe when latency was seen at one batch size for this long"
    )


class Guards(Section):
    min_gain: Annotated[float, Tunable(0.002, 0.1)] = Field(
        0.01, ge=0, description="The smallest predicted gain worth a change"
    )
    min_move_gain: Annotated[float, Tunable(0.002, 0.2)] = Field(
        0.005, ge=0, description="The same for a role move, beyond what other knobs can give"
    )
    urgent_gain: Annotated[float, Tunable(0.03, 1)] = Field(
        0.25, ge=0, description="A gain above this waits for neither persistence nor cooldown"
    )
    persist_steps: Annotated[int, Tunable(1, 12)] = Field(
        3, ge=1, description="A proposal must hold for this many steps in a row"
    )
    cooldown_steps: Annotated[int, Tunable(1, 20)] = Field(4, ge=0, description="Steps of rest after a change")
    max_change_factor: Annotated[float, Tunable(1.25, 10)] = Field(
        5.0, gt=1, description="The most that batch or concurrency changes at once"
    )
    payback_factor: Annotated[float, Tunable(0.1, 10)] = Field(
        2.0, ge=0, description="A role move must save this multiple of its cost"
    )
    verify_steps: Annotated[int, Tunable(3, 24)] = Field(
        8, ge=1, description="Steps measured before and after a role move, to judge it"
    )
    undo_loss: Annotated[float, Tunable(0.05, 0.5)] = Field(
        0.15, gt=0, le=1, description="Undo a role move that lost more than this share of goodput"
    )
    undo_rest_steps: Annotated[int, Tunable(10, 200)] = Field(
        50, ge=0, description="An undone move, or a limit at which ESS collapsed, is barred this long"
    )
    ess_floor: float = Field(0.5, ge=0, lt=1, description="An ESS below this may be a collapse, which halves the limit")
    ess_surprise: float = Field(0.6, gt=0, le=1, description="It is one if also below this share of the expected ESS")


class LearningRate(Section):
    follow_batch: bool = Field(True, description="Scale the learning rate when the batch changes")
    tolerance: Annotated[float, Tunable(0.01, 0.3)] = Field(
        0.015, gt=0, description="The rate is set anew when it is this share away from its aim"
    )
    min_scale: float = Field(0.25, gt=0, le=1, description="The lowest multiple of the job's learning rate")
    max_scale: float = Field(4.0, ge=1, description="The highest multiple of the job's learning rate")

    @property
    def bounds(self) -> tuple[float, float]:
        return (self.min_scale, self.max_scale) if self.follow_batch else (1.0, 1.0)


class ScriptedMove(Section):
    """Sets knobs after a step, whatever their modes and the guards. The job's limits still hold."""

    step: int = Field(ge=1, description="In a scripted move: it is made after this step")
    trainers: int | None = Field(None, ge=1)
    batch_groups: int | None = Field(None, ge=1)
    max_staleness: int | None = Field(None, ge=0)
    concurrency: int | None = Field(None, ge=1)
    lending: bool | None = None

    @property
    def values(self) -> dict[Knob, int]:
        return {knob: int(value) for knob in KNOBS if (value := getattr(self, knob)) is not None}


class Policy(Section):
    format_version: Literal[1] = 1
    script: list[ScriptedMove] = []
    trainers: KnobPolicy = KnobPolicy()
    batch_groups: KnobPolicy = KnobPolicy()
    max_staleness: KnobPolicy = KnobPolicy()
    concurrency: KnobPolicy = KnobPolicy()
    lending: LendingPolicy = LendingPolicy()
    batching: Batching = Batching()
    estimation: Estimation = Estimation()
    planner: Planner = Planner()
    guards: Guards = Guards()
    learning_rate: LearningRate = LearningRate()
    tune: dict[str, Any] = {}
    """For tuning alone: a range `[low, high]` for a key, or `"pinned"` for a key or a whole section."""

    @field_validator("tune")
    @classmethod
    def _names_numbers(cls, given: dict[str, Any]) -> dict[str, Any]:
        tune: dict[str, Any] = {}
        for name, value in given.items():  # TOML reads a dotted key as a table
            tune |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
        numbers = cls.numbers()
        for key, value in tune.items():
            if key not in numbers and not (value == "pinned" and any(other.startswith(f"{key}.") for other in numbers)):
                raise ValueError(f"{key} is not a number that can be tuned; choose from {', '.join(numbers)}")
            if value != "pinned":
                cls._check_range(key, value)
        return tune

    @classmethod
    def _check_range(cls, key: str, ends: Any) -> None:
        numeric = isinstance(ends, list) and all(type(end) in (int, float) for end in ends)
        if not (numeric and len(ends) == 2 and ends[0] <= ends[1]):
            raise ValueError(f'{key} is {ends!r}, but it should be "pinned" or [low, high]')
        section, name = key.split(".")
        for end in ends:
            try:
                type(cls.model_fields[section].default).model_validate({name: end})
            except ValidationError as error:
                raise ValueError(f"{key} can't be {end}: {error.errors()[0]['msg'].lower()}") from None

    @classmethod
    def numbers(cls) -> dict[str, Tunable | None]:
        """Every number that always has a value, by its dotted key, with the range that is searched by default."""
        return {
            f"{name}.{key}": next((mark for mark in field.metadata if isinstance(mark, Tunable)), None)
            for name, section in cls.model_fields.items()
            if isinstance(section.default, Section)
            for key, field in type(section.default).model_fields.items()
            if field.annotation in (int, float)
        }

    def mode(self, knob: Knob) -> Mode:
        mode: Mode = "pinned" if knob == "trainers" and self.lending.use == "always" else getattr(self, knob).mode
        return mode

    def bounds(self, knob: Knob, limits: Limits) -> tuple[int, int]:
        """The policy's, inside the job's, which win."""
        lowest, highest = limits.bounds(knob)
        if knob == "lending":
            return lowest, highest
        own: KnobPolicy = getattr(self, knob)
        low, high = (own.min or 0, highest if own.max is None else own.max)
        return min(max(low, lowest), highest), max(min(high, highest), lowest)

    def enforced(self, knobs: Knobs, limits: Limits) -> Knobs:
        """The knobs with this policy's pinned values and bounds applied."""
        values: dict[Knob, int] = {}
        for knob in KNOBS[:-1]:
            low, high = self.bounds(knob, limits)
            pinned = getattr(self, knob).value
            values[knob] = min(max(knobs.get(knob) if pinned is None else pinned, low), high)
        if self.lending.mode == "pinned":
            values["lending"] = int(self.lending.use != "never")
        elif values["trainers"] == limits.slots:
            values["lending"] = 1
        if self.lending.use == "always":
            values["trainers"] = limits.slots
        return limits.made_workable(knobs.changed(values))
