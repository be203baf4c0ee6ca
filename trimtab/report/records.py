"""The schemas of the run folder's records, limited to what a report reads. Nearly every field may be absent."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trimtab.errors import InputError
from trimtab.monitoring.readings import reasons_of
from trimtab.records.recorded_steps import taught_groups

Count = Annotated[int, Field(ge=0, lt=10**12)]
Amount = Annotated[float, Field(ge=0, lt=1e30)]
Number = Annotated[float, Field(gt=-1e30, lt=1e30)]
BULK = ("response_tokens", "prompt_ids", "call_waits_s")
Setting = int | float | str | None


class Record(BaseModel):
    step: Count


class Decode(BaseModel):
    steps: Annotated[float, Field(ge=1, lt=1e30)]
    sequences: Amount
    kv_tokens: Amount
    prefill_tokens: Amount = 0.0
    seconds: Amount


class Step(Record):
    model_config = ConfigDict(extra="allow")  # `bottleneck` reads more of a step than the page does

    time_s: Amount
    trainers: Count | None = None
    samplers: Count | None = None
    batch_groups: Count | None = None
    max_staleness: Count | None = None
    concurrency: Count | None = None
    lending: Count | None = None
    episodes: Count | None = None
    turns_mean: Amount | None = None
    environment_wait_s: Amount | None = None
    environment_wait_max_s: Amount | None = None
    tool_calls: Count | None = None
    tool_errors: Count | None = None
    learning_rate: Amount | None = None
    groups: Count | None = None
    skipped_groups: Count | None = None
    taught_groups: Count | None = None
    updated: bool | None = None
    grad_norm: float | None = None
    response_tokens_mean: Amount | None = None
    staleness_mean: Amount | None = None
    staleness_max: Amount | None = None
    ess: Amount | None = None
    sequence_ess: Amount | None = None
    ess_by_lag: dict[Count, tuple[Amount, Amount | None]] | None = None
    noise_scale_groups: Number | None = None
    noise_is_lower_bound: bool | None = None
    entropy: Number | None = None
    kl: Amount | None = None
    masked_share: Amount | None = None
    truncated_share: Amount | None = None
    collapsed: bool | None = None
    reward_mean: Number | None = None
    progress: Amount | None = None
    predicted_goodput: Number | None = None
    measured_goodput: Number | None = None
    moved: bool | None = None
    slot_s: dict[str, Number | None] | None = None
    decode: list[Decode] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_bulk(cls, record: Any) -> Any:
        """Drops the per-rollout fields, which would take gigabytes for a long run."""
        if isinstance(record, dict):
            return {key: value for key, value in record.items() if key not in BULK}
        return record

    @model_validator(mode="after")
    def _with_taught_groups(self) -> Self:
        update_kl = (self.model_extra or {}).get("update_kl")
        self.taught_groups = taught_groups(
            vars(self) | {"update_kl": update_kl if isinstance(update_kl, list) else None}
        )
        return self


class RateChange(BaseModel):
    before: Amount
    after: Amount
    message: str


class Decision(Record):
    reason: str
    message: str | None = None
    before: dict[str, Setting]
    after: dict[str, Setting]
    predicted_gain: Number | None = None
    guard: str | None = None
    warning: str | None = None
    rate_change: RateChange | None = None

    @model_validator(mode="after")
    def _with_rate_as_a_knob(self) -> Self:
        if rate := self.rate_change:
            self.before["learning_rate"], self.after["learning_rate"] = (
                float(f"{v:.3g}") for v in (rate.before, rate.after)
            )
            self.message = reasons_of(self.model_dump())
        return self

    @property
    def changed(self) -> list[str]:
        """The knobs that this decision changed. The list is empty for a hold."""
        return [knob for knob, value in self.after.items() if self.before.get(knob, value) != value]


class Sample(Record):
    row: int | None = None
    prompt: Any
    response: Any
    messages: list[dict[str, Any]] | None = None
    reward: Number | None = None


class Evaluation(Record):
    time_s: Amount
    reward_mean: Number | None = None
    prompts: Count | None = None
    failed: Count | None = None
    too_long: Count | None = None
    unusable: Count | None = None
    in_training: Count | None = None
    partial: bool = False
    number: int = 0
    """How many records of the file came before this one."""


class Resume(BaseModel):
    step: Count | None
    """The step that the run went on from, if that was recorded."""
    changed: dict[str, tuple[Any, Any]] = {}
    comparable: bool = True
    training_comparable: bool = False
    held_out_comparable: bool = False
    """If not all scores can be compared across the resume, these two say which still can."""
    evals: Count = 0

    @property
    def changes_the_reward(self) -> bool:
        return not (self.comparable or self.training_comparable)

    @property
    def changes_held_out_scores(self) -> bool:
        return not (self.comparable or self.held_out_comparable)


class Fault(Record):
    time_s: Amount
    what: str
    recovery_s: Amount | None = None


class Summary(BaseModel):
    status: str
    simulated: bool | None = None
    error: str | None = None
    role_moves: Count | None = None
    rollbacks: Count | None = None
    groups: dict[str, int] = {}
    reward_last: Number | None = None
    model_step: Count | None = None
    collapsed: bool | None = None
    warnings: list[str] = []


Kind = TypeVar("Kind", bound=BaseModel)


def salvage(path: Path, kind: type[Kind], damage: list[str]) -> Iterator[Kind]:
    """Yields a file's valid records, and notes each other line in `damage`, so that a crashed run can be reported."""
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield kind.model_validate(parse(line))
                except (ValueError, RecursionError) as error:
                    if line.strip() and line.endswith(b"\n"):  # a line with no newline was cut, or is being written
                        damage.append(f"line {number} {problem(error)}")
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error


def parse(text: bytes) -> Any:
    """Parses JSON, reading NaN and Infinity as None."""
    return json.loads(text, parse_constant=lambda _: None)


def problem(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return "is not JSON"
    first = error.errors()[0]
    if not first["loc"]:
        return "is not a JSON object"
    key = first["loc"][0]
    return f"has no {key}" if first["type"] == "missing" else f"has {first['input']!r:.40} in {key}"
