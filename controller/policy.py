"""The schema of a policy file, which contains every number of the controller's that is worth tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, ValidationError, field_validator, model_validator

from controller.knobs import KNOBS, Knob, Knobs, Limits, clamp, given_knobs
from controller.learned import Learned, WarmStart
from controller.retired import migrated
from controller.section import LARGEST, Section


@dataclass(frozen=True)
class Tunable:
    """Marks a number that tuning may choose, and gives the range to search.

    Safety limits are not marked, because a tuning score can't see the harm that they prevent.
    """

    low: float
    high: float


Mode = Literal["auto", "advise", "pinned"]
MODES = "auto sets the knob, advise only logs a choice, and pinned keeps it fixed"


class KnobPolicy(Section):
    mode: Mode = Field("auto", description=MODES)
    value: int | None = Field(None, ge=0, description="A pinned knob's value; by default, its current one")
    min: int | None = Field(None, ge=0, description="The knob's lowest value")
    max: int | None = Field(None, ge=0, description="The knob's highest value")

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
        description="If pinned: never, when_starved (no batch is ready), or always (every slot samples and trains)",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.use != "never" and self.mode != "pinned":
            raise ValueError('use needs mode = "pinned"')
        return self


class Batching(Section):
    pool_batches: int = Field(
        0, ge=0, description="Batches of prompts admitted at once, as a pool; 0 admits continuously"
    )
    at_update: Literal["continue", "restart"] = Field(
        "continue", description="After an update, a pool's untrained rollouts continue, or restart on-policy"
    )
    lockstep: bool = Field(
        False, description="Assign each batch to the engines at once, so that a synchronous run repeats exactly"
    )

    @property
    def restarts(self) -> bool:
        return self.at_update == "restart" and self.pool_batches > 0


class Objective(Section):
    aim: Literal["speed", "gpu_hours"] = Field(
        "speed", description="speed uses every slot; gpu_hours gives back those that the time budget can spare"
    )
    min_speed: float = Field(0.78, gt=0, le=1, description="The time budget, as a share of the speed with every slot")
    deadline_hours: float | None = Field(
        None, gt=0, le=LARGEST, description="The time budget in hours of training; replaces `min_speed`"
    )
    max_slots: int | None = Field(None, ge=1, description="The most slots to keep, whatever the aim")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.deadline_hours and self.aim == "speed":
            raise ValueError('deadline_hours needs aim = "gpu_hours"')
        return self


class Estimation(Section):
    half_life_steps: Annotated[float, Tunable(1, 30)] = Field(
        3.0, gt=0, description="Half-life of speeds, costs and response lengths"
    )
    shape_half_life_steps: Annotated[float, Tunable(10, 200)] = Field(
        150.0, gt=0, description="Half-life of the shapes of the latency and training-time curves"
    )
    noise_half_life_steps: Annotated[float, Tunable(5, 100)] = Field(
        60.0, gt=0, description="Half-life of gradient noise, and of ESS at each lag"
    )
    drift_half_life_steps: float = Field(3.0, gt=0, description="Half-life of the KL between sampler and trainer")
    min_samples: Annotated[int, Tunable(1, 6)] = Field(
        2, ge=1, description="A signal with fewer readings counts as missing"
    )
    long_step_s: float = Field(300.0, gt=0, description="After a step this long, one reading is enough")
    max_age_steps: int = Field(20, ge=1, description="A signal whose last reading is older counts as missing")


class Planner(Section):
    every_steps: Annotated[int, Tunable(2, 16)] = Field(4, ge=1, description="The most steps between plans")
    tolerance: Annotated[float, Tunable(0.0003, 0.015)] = Field(
        0.003, ge=0, lt=1, description="The share of goodput given up to leave a knob alone, or to lower the limit by 1"
    )
    bias_per_lag: Annotated[float, Tunable(0.001, 0.3)] = Field(
        0.005, ge=0, le=LARGEST, description="The share of progress assumed lost per step of mean lag"
    )
    bias_per_kl: Annotated[float, Tunable(0.1, 10)] = Field(
        1.5, ge=0, le=LARGEST, description="The share of progress lost per unit of drift (KL, in nats a token)"
    )
    """The default is a rough fit to the simulator's real learner, whose tasks differ widely in it."""


class Guards(Section):
    change_cost_steps: Annotated[float, Tunable(0.01, 1)] = Field(
        0.05, ge=0, le=LARGEST, description="The cost of any change, in steps; a role move also costs its pause"
    )
    payback_factor: Annotated[float, Tunable(0.1, 10)] = Field(
        2.0, ge=0, description="A change, or lending, must save this multiple of its cost; 2 also covers the way back"
    )
    max_change_factor: Annotated[float, Tunable(1.25, 10)] = Field(
        5.0, gt=1, le=LARGEST, description="One decision changes the batch size or concurrency by at most this factor"
    )
    verify_steps: Annotated[int, Tunable(3, 24)] = Field(
        8, ge=1, description="Steps measured on each side of a change, to judge it"
    )
    undo_rest_steps: Annotated[int, Tunable(10, 200)] = Field(
        50, ge=0, description="Steps before retrying a change that lost, or a staleness at which ESS collapsed"
    )
    ess_floor: float = Field(0.5, ge=0, lt=1, description="ESS has collapsed if it is below this share of the expected")


class LearningRate(Section):
    mode: Literal["job", "auto"] = Field(
        "job", description="job trusts the job's rate; auto finds one from the measured drift"
    )
    value: float | None = Field(None, gt=0, description="Use this rate from now on, whatever the mode and the batch")
    follow_batch: bool = Field(True, description="Scale the job's rate with the batch size")
    tolerance: Annotated[float, Tunable(0.01, 0.3)] = Field(
        0.1, gt=0, description="Change the rate once it is this share off its ideal"
    )
    min_scale: float = Field(0.25, gt=0, le=1, description="The lowest multiple of the job's rate, or of a tuned one")
    max_scale: float = Field(2.0, ge=1, description="The highest multiple of that rate")
    rise_on_bound: bool = Field(
        False,
        description="In job mode, raise the rate for a larger batch even if the noise scale is only a lower bound",
    )
    ramp_factor: float = Field(1.25, gt=1, description="The rate rises by at most this factor a step")
    start_scale: float = Field(0.03, gt=0, le=1, description="auto starts at this multiple of the job's rate")
    kl_budget: Annotated[float, Tunable(0.005, 0.2)] = Field(
        0.025, gt=0, le=1, description="auto's ceiling on the KL of a noiseless step, as a share of the entropy"
    )
    ordinary_kl: float = Field(
        0.003,
        gt=0,
        le=1,
        description="An ordinary step's KL as a share of the entropy; an untried rise aims at it",
    )

    @property
    def bounds(self) -> tuple[float, float]:
        return (self.min_scale, self.max_scale) if self.follow_batch or self.mode == "auto" else (1.0, 1.0)


class Collapse(Section):
    max_rollbacks: int = Field(0, ge=0, description="How many times a collapsed run may go back to a good state")
    stop_after_steps: int = Field(
        10, ge=0, description="Stop a live run after this many steps of a collapse that it can't undo; 0 never stops"
    )


class ScriptedMove(Section):
    """Sets knobs after a given step, whatever their modes and the gate say. The job's limits still apply."""

    step: int = Field(ge=1, description="The move is made after this step")
    trainers: int | None = Field(None, ge=1)
    batch_groups: int | None = Field(None, ge=1)
    max_staleness: int | None = Field(None, ge=0)
    concurrency: int | None = Field(None, ge=1)
    lending: bool | None = None

    @property
    def values(self) -> dict[Knob, int]:
        return given_knobs(self)


class Policy(Section):
    format_version: Literal[1] = 1
    logic: str | None = Field(None, min_length=1, description="`FILE.py:CLASS` of your own replacement for the planner")
    script: list[ScriptedMove] = Field(default_factory=list)
    objective: Objective = Objective()
    trainers: KnobPolicy = KnobPolicy()
    batch_groups: KnobPolicy = KnobPolicy()
    max_staleness: KnobPolicy = KnobPolicy()
    concurrency: KnobPolicy = KnobPolicy()
    episodes: KnobPolicy = KnobPolicy()
    lending: LendingPolicy = LendingPolicy()
    batching: Batching = Batching()
    estimation: Estimation = Estimation()
    planner: Planner = Planner()
    guards: Guards = Guards()
    learning_rate: LearningRate = LearningRate()
    collapse: Collapse = Collapse()
    start: WarmStart = WarmStart()
    learned: Learned | None = None
    tune: dict[str, Any] = Field(default_factory=dict)
    """Read only by tuning. It gives a key a range, `[low, high]`, or marks a key or a whole section `"pinned"`."""

    _note: str | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _migrate(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        values, note = migrated(given, Guards().change_cost_steps)
        policy = validate(values)
        policy._note = note
        return policy

    @property
    def retired_note(self) -> str | None:
        """Names the keys that were given but are retired."""
        return self._note

    @field_validator("tune")
    @classmethod
    def _check_tune(cls, tune: dict[str, Any]) -> dict[str, Any]:
        numbers = [*cls.numbers(), *(f"start.{key}" for key in WarmStart.model_fields if key != "lending")]
        for key, value in tune.items():
            pins_a_section = value == "pinned" and any(number.startswith(f"{key}.") for number in numbers)
            if key not in numbers and not pins_a_section:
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
        """Each numeric setting that can't be None, by dotted key, with its default search range if it has one."""
        return {
            f"{name}.{key}": next((mark for mark in field.metadata if isinstance(mark, Tunable)), None)
            for name, section in cls.model_fields.items()
            if isinstance(section.default, Section)
            for key, field in type(section.default).model_fields.items()
            if field.annotation in (int, float)
        }

    def get(self, key: str) -> Any:
        """The value of a dotted key, which is None if its section is absent."""
        section, name = key.split(".")
        return getattr(getattr(self, section), name, None)

    def changed(self, values: Mapping[str, Any]) -> "Policy":
        """This policy with other values for some dotted keys."""
        sections = self.model_dump()
        for key, value in values.items():
            section, name = key.split(".")
            sections[section][name] = value
        return Policy.model_validate(sections)

    def mode(self, knob: Knob) -> Mode:
        """A knob's mode. Always lending pins the trainers, and in lockstep the concurrency too."""
        if self.lending.use == "always":
            if knob == "trainers":
                return "pinned"
            if knob == "concurrency" and self.batching.lockstep:
                return "pinned"
        mode: Mode = getattr(self, knob).mode
        return mode

    def bounds(self, knob: Knob, limits: Limits) -> tuple[int, int]:
        """The lowest and highest value of a knob: the policy's bounds, clamped to the job's limits."""
        lowest, highest = limits.bounds(knob)
        if knob == "lending":
            return lowest, highest
        own: KnobPolicy = getattr(self, knob)
        low = own.min or 0
        high = highest if own.max is None else own.max
        return clamp(low, lowest, highest), max(min(high, highest), lowest)

    def episode_bounds(self, limits: Limits, now: int | None = None) -> tuple[int, int]:
        """The fewest and the most episodes in flight. A pinned knob with no value stays where it is `now`."""
        own = self.episodes
        lowest = limits.group_size
        highest = limits.max_episodes or LARGEST
        low = own.min or 0
        high = highest if own.max is None else own.max
        pinned = own.value or now
        if own.mode == "pinned" and pinned:
            low = high = clamp(pinned, low, high)
        return int(clamp(low, lowest, highest)), int(max(min(high, highest), lowest))

    def starting_knobs(self, job_start: Knobs, limits: Limits) -> Knobs:
        """The knobs of the first step. This policy's starting values replace the job's, and the job's limits win."""
        return self.enforced(job_start.changed(self.start.knobs), limits)

    def enforced(self, knobs: Knobs, limits: Limits) -> Knobs:
        """The knobs with this policy's pinned values and bounds applied."""
        values: dict[Knob, int] = {}
        for knob in KNOBS:
            if knob != "lending":
                pinned = getattr(self, knob).value
                wanted = knobs.get(knob) if pinned is None else pinned
                values[knob] = clamp(wanted, *self.bounds(knob, limits))
        if self.lending.mode == "pinned":
            values["lending"] = int(self.lending.use != "never")
        elif values["trainers"] == limits.slots:
            values["lending"] = 1
        if self.lending.use == "always":
            values["trainers"] = limits.slots
            if self.batching.lockstep and self.concurrency.value is None:  # each engine runs all that it is given
                values["concurrency"] = self.bounds("concurrency", limits)[1]
        return limits.made_workable(knobs.changed(values))
