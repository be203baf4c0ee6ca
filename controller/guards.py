"""Guards block or limit a proposal before it reaches the run, as in the Kubernetes autoscaler."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from controller.decision import Proposal
from controller.knobs import KNOBS, Knobs
from controller.model.search import Space
from controller.observation import Observation
from controller.policy import Guards, Policy

NEVER = -(10**9)


class Streak(NamedTuple):
    """Consecutive steps on which the planner proposed the same kind of change."""

    since_step: int
    direction: int = 0
    forgone_s: float = 0.0
    """The time lost so far by not acting."""


@dataclass(frozen=True)
class History:
    """What the guards remember: the streaks for a knob change and for a role move, and the steps of past changes."""

    tuning: Streak | None = None
    moving: Streak | None = None
    changed_at: int = NEVER
    moved_at: int = NEVER
    undone_at: int = NEVER
    undone_direction: int = 0
    last_changes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each knob, the step of its last change, and 1 if that raised it or -1 if it lowered it."""

    def after_change(self, step: int, now: Knobs, target: Knobs) -> "History":
        changes = {str(k): (step, 1 if v > now.get(k) else -1) for k, v in now.differences(target).items()}
        history = replace(self, tuning=None, changed_at=step, last_changes=self.last_changes | changes)
        return replace(history, moving=None, moved_at=step) if "trainers" in changes else history

    def without_reversals(self, space: Space, observation: Observation, steps: int, undone_only: bool = False) -> Space:
        """Narrow the space, so that no knob can go back on a change that it had within this many steps."""
        narrowed = dict(space)
        for knob, (low, high) in space.items():
            step, direction = self.last_changes.get(knob, (NEVER, 0))
            if observation.step - step <= steps and (step == self.undone_at or not undone_only):
                now = min(max(observation.knobs.get(knob), low), high)
                narrowed[knob] = (now, high) if direction > 0 else (low, now)
        return narrowed


def continued(
    streak: Streak | None, target: Knobs, gain: float, min_gain: float, observation: Observation
) -> Streak | None:
    """Start or extend the streak for this step's proposal. A proposal that gains too little ends the streak."""
    if target == observation.knobs or not gain >= min_gain:
        return None
    direction = (target.trainers > observation.knobs.trainers) - (target.trainers < observation.knobs.trainers)
    if streak is None or streak.direction != direction:
        streak = Streak(observation.step, direction)
    return streak._replace(forgone_s=streak.forgone_s + observation.interval_s * gain / (1 + gain))


def objection(guards: Guards, gain: float, streak: Streak | None, step: int, last_step: int) -> str | None:
    """The code of the first guard that blocks a proposal, or None if it may go ahead."""
    if streak is None:
        return "min_gain"
    if gain >= guards.urgent_gain:
        return None
    if step - streak.since_step + 1 < guards.persist_steps:
        return "persistence"
    return "cooldown" if step - last_step < guards.cooldown_steps else None


def move_objection(
    guards: Guards, gain: float, history: History, observation: Observation, move_s: float
) -> str | None:
    if guard := objection(guards, gain, history.moving, observation.step, history.moved_at):
        return guard
    assert history.moving
    if (
        history.moving.direction == history.undone_direction
        and observation.step - history.undone_at < guards.undo_rest_steps
    ):
        return "undone_recently"
    # Both the time that the move can still save and the time already lost by not moving must cover its cost.
    # So a load that swings back before that much time is lost causes no move.
    ahead_s = math.inf if observation.remaining_s is None else observation.remaining_s * gain / (1 + gain)
    return "payback" if min(ahead_s, history.moving.forgone_s) < guards.payback_factor * move_s else None


def rate_limited(guards: Guards, now: Knobs, target: Knobs) -> Knobs:
    def near(value: int, wanted: int) -> int:
        factor = guards.max_change_factor
        return min(max(wanted, math.floor(value / factor)), math.ceil(value * factor))

    return target._replace(
        batch_groups=near(now.batch_groups, target.batch_groups), concurrency=near(now.concurrency, target.concurrency)
    )


def vetted(
    policy: Policy, proposal: Proposal, history: History, observation: Observation, move_s: float, highest_limit: int
) -> tuple[Knobs, str | None, History]:
    """Put a proposal that isn't the planner's through every guard. Return the knobs to use, and the guard if any.

    One that predicts no gain is taken to be just worth making, and a role move then need not show that it pays back.
    """
    rules, now, wanted, stated = policy.guards, observation.knobs, proposal.target, proposal.predicted_gain
    space = {
        knob: policy.bounds(knob, observation.limits) if policy.mode(knob) == "auto" else (now.get(knob),) * 2
        for knob in KNOBS
    }
    low, high = space["max_staleness"]
    space["max_staleness"] = low, min(high, max(low, highest_limit))
    rested = history.without_reversals(space, observation, rules.undo_rest_steps, undone_only=True)
    onward = history.without_reversals(
        rested, observation, -1 if (stated or 0) >= rules.urgent_gain else rules.reverse_after_steps
    )
    advised = any(policy.mode(knob) == "advise" for knob in now.differences(wanted))
    target, guard = wanted, None
    for name, ranges in (("advise" if advised else "bounds", space), ("undone_recently", rested), ("reversal", onward)):
        clamped = Knobs(*(min(max(target.get(knob), ranges[knob][0]), ranges[knob][1]) for knob in KNOBS))
        target, guard = clamped, name if clamped != target else guard
    limited = rate_limited(rules, now, target)
    target, guard = observation.limits.made_workable(limited), "rate_limit" if limited != target else guard
    if moves := target.trainers != now.trainers:
        gain = rules.min_move_gain if stated is None else stated
        history = replace(
            history, tuning=None, moving=continued(history.moving, target, gain, rules.min_move_gain, observation)
        )
    else:
        gain = rules.min_gain if stated is None else stated
        history = replace(
            history, moving=None, tuning=continued(history.tuning, target, gain, rules.min_gain, observation)
        )
    if target == now:
        return now, guard or "bounds", history
    blocking = (
        move_objection(rules, gain, history, observation, 0.0 if stated is None else move_s)
        if moves
        else objection(rules, gain, history.tuning, observation.step, history.changed_at)
    )
    return now if blocking else target, blocking or guard, history
