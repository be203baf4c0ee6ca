"""The record of one decision of the controller, which is a line of `decisions.jsonl`."""

from collections.abc import Mapping
from typing import Any

from controller.decision import Check, RateChange
from trimtab.records.record import Count, Number, Record
from trimtab.records.step_record import EMPTY

Setting = int | float | str | None


class DecisionRecord(Record):
    """A `Decision` in the job's units: the values in `rate_change` are learning rates, and not multiples of one."""

    step: Count
    """The step after which it was made."""
    reason: str
    """The stable code of its reason."""
    message: str | None = None
    """The measurements behind it."""
    before: dict[str, Setting]
    """The knobs, with `episodes` if the job has an environment, and `slots` if the decision sets them."""
    after: dict[str, Setting]
    """The same from now on."""
    learning_rate_scale: float | None = None
    """The multiple of the job's learning rate to use from now on."""
    predicted_gain: Number | None = None
    """The predicted relative gain in goodput: 0.1 is 10% faster."""
    guard: str | None = None
    """The code of the guard that blocked the proposal, or that applied only part of it."""
    inputs: Mapping[str, Any] = EMPTY
    """The estimates that it rests on, and under `proposed` the knobs that were asked for."""
    rate_change: RateChange | None = None
    """A new target for the learning rate."""
    check: Check | None = None
    """What followed an earlier change."""
    warning: str | None = None
    """Something that the user should know, and that no knob can mend."""
    roll_back_to: int | None = None
    """If set, the run has collapsed, and goes back to this step or an earlier one."""

    @property
    def changes(self) -> dict[str, tuple[Any, Any]]:
        """Each setting that it changed, with the values before and after. A hold has none."""
        changes: dict[str, tuple[Any, Any]] = {}
        for knob, old in self.before.items():
            if self.after.get(knob, old) != old:
                changes[knob] = old, self.after[knob]
        if self.rate_change:
            changes["learning_rate"] = self.rate_change.before, self.rate_change.after
        return changes

    @property
    def evidence(self) -> str:
        """The measurements behind a change of the knobs and of the learning rate. One that they share is given once."""
        messages = [self.message, self.rate_change.message if self.rate_change else None]
        clauses: list[str] = []
        for message in filter(None, messages):
            for clause in message.split("; "):
                if not any(earlier.endswith(clause) for earlier in clauses):
                    clauses.append(clause)
        return "; ".join(clauses)
