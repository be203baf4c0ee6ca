"""Judges a role move by comparing the goodput measured before and after it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from controller.decision import Proposal
from controller.knobs import Knobs
from controller.model.goodput import Learning
from controller.observation import Observation
from controller.policy import Guards

SAME_WORK_FACTOR = 1.25
"""If the response length changed by more than this factor, the steps before and after a move can't be compared."""


class Step(NamedTuple):
    groups: int
    response_tokens: int
    seconds: float


@dataclass(frozen=True)
class Review:
    slots: int = 0
    recent: tuple[Step, ...] = ()
    before: tuple[Step, ...] = ()
    origin: Knobs | None = None
    """The knobs before the move that is under review."""
    predicted_gain: float = 0.0

    def after_step(self, seen: Observation, guards: Guards) -> "Review":
        if seen.limits.slots != self.slots:  # a resized cluster would distort the comparison, so start again
            return Review(seen.limits.slots)
        if seen.moved or not 0 < seen.interval_s < 1e9 or not seen.batch.groups:
            return replace(self, recent=())
        step = Step(seen.batch.groups, sum(map(sum, seen.batch.response_tokens)), seen.interval_s)
        return replace(self, recent=(*self.recent, step)[-guards.verify_steps :])

    def after_move(self, origin: Knobs, predicted_gain: float | None, guards: Guards) -> "Review":
        """Start the review of a move. Only planned moves are reviewed, not those that the user asked for, nor undos."""
        if predicted_gain is None or len(self.recent) < guards.verify_steps:
            return Review(self.slots)
        return Review(self.slots, (), self.recent, origin, predicted_gain)

    def verdict(self, learning: Learning, guards: Guards) -> tuple[Proposal | None, "Review"]:
        """Finish the review once enough steps are measured. Returns a proposal to undo the move if it lost goodput."""
        if self.origin is None or len(self.recent) < guards.verify_steps:
            return None, self
        (old, old_length), (new, new_length) = (_rate(steps, learning) for steps in (self.before, self.recent))
        comparable = 1 / SAME_WORK_FACTOR < new_length / old_length < SAME_WORK_FACTOR
        gain = new / old * max(1.0, new_length / old_length) - 1
        if not comparable or gain > -guards.undo_loss:
            return None, Review(self.slots, self.recent)
        message = f"the last move changed goodput by {gain:+.0%}, where {self.predicted_gain:+.0%} was predicted"
        return Proposal(self.origin, "undo", message), Review(self.slots)


def _rate(steps: tuple[Step, ...], learning: Learning) -> tuple[float, float]:
    """The learning progress per second over these steps, and their mean response tokens per group."""
    groups, tokens, seconds = map(sum, zip(*steps, strict=True))
    progress = sum(step.groups / (step.groups + learning.noise_groups) for step in steps)
    return progress / seconds, max(tokens / groups, 1)
