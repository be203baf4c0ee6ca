"""Reads what it can of a run folder's records, and has the schemas of those that only a report checks."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trimtab.errors import InputError
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.record import Amount, BadRecord, Count, Number, problem_in
from trimtab.records.step_record import WITHOUT_ROLLOUTS, StepRecord

DECISION_FIELDS = ("step", "reason", "message", "before", "after", "predicted_gain", "guard", "warning", "rate_change")


def step_from(values: Any) -> StepRecord:
    """Nearly every field may be absent."""
    step = StepRecord.from_json(values, WITHOUT_ROLLOUTS, needed=("step", "time_s"))
    step.taught_groups = step.groups_with_gradient
    return step


def decision_from(values: Any) -> DecisionRecord:
    """A report shows the learning rate as one more knob."""
    decision = DecisionRecord.from_json(values, DECISION_FIELDS, needed=("step", "reason", "before", "after"))
    decision.inputs = _prediction_in(values.get("inputs"))
    if rate := decision.rate_change:
        decision.before["learning_rate"] = float(f"{rate.before:.3g}")
        decision.after["learning_rate"] = float(f"{rate.after:.3g}")
        decision.message = decision.evidence
        decision.rate_change = None
    return decision


class Forecast(BaseModel):
    """What the controller predicted for one choice of settings."""

    step_s: Number
    lag: Number
    progress: Number


class Prediction(BaseModel):
    before: Forecast
    after: Forecast


def _prediction_in(inputs: Any) -> dict[str, Any]:
    """A report keeps only this of a decision's inputs. Earlier releases, scripts and users' logic give none."""
    if not isinstance(inputs, dict) or "predicted" not in inputs:
        return {}
    try:
        return {"predicted": Prediction.model_validate(inputs["predicted"]).model_dump()}
    except ValidationError:
        return {}


class Sample(BaseModel):
    step: Count
    row: int | None = None
    prompt: Any
    response: Any
    messages: list[dict[str, Any]] | None = None
    reward: Number | None = None


class Fork(BaseModel):
    run: str
    step: Count


class Evaluation(BaseModel):
    step: Count
    time_s: Amount
    reward_mean: Number | None = None
    reward_error: Number | None = None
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


class Fault(BaseModel):
    step: Count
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
    ended_by: str | None = None
    warnings: list[str] = []


Kind = TypeVar("Kind")


def salvage(path: Path, check: Callable[[Any], Kind], damage: list[str]) -> Iterator[Kind]:
    """Yields a file's valid records, and notes each other line in `damage`, so that a crashed run can be reported."""
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield check(parse(line))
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
    if isinstance(error, BadRecord):
        return str(error)
    return problem_in(error) if isinstance(error, ValidationError) else "is not JSON"
