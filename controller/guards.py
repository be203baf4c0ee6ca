"""Guards block or limit a proposal before it reaches the run, as in the Kubernetes autoscaler."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from controller.decision import Proposal
from controller.knobs import KNOBS, Knob, Knobs, clamp, direction
from controller.model.search import Space
from controller.observation import Observation
from controller.policy import Guards, Policy

NEVER = -(10**9)


class Streak(NamedTuple):
    """Consecutive steps on which the planner proposed the same kind of change."""

    since_step: int
    direction: int = 0
    """1 for more trainers, -1 for fewer, and 0 for no role move."""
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
        changes = {str(knob): (step, direction(now.get(knob), target.get(knob))) for knob in now.differences(target)}
        history = replace(self, tuning=None, changed_at=step, last_changes=self.last_changes | changes)
        return replace(history, moving=None, moved_at=step) if "trainers" in changes else history

    def without_reversals(self, space: Space, observation: Observation, steps: int, undone_only: bool = False) -> Space:
        """Narrow the space, so that no knob can go back on a change that it had within this many steps."""
        narrowed = dict(space)
        for knob, (low, high) in space.items():
            changed_at, last_direction = self.last_changes.get(knob, (NEVER, 0))
            if undone_only and changed_at != self.undone_at:
                continue
            if observation.step - changed_at <= steps:
                now = clamp(observation.knobs.get(knob), low, high)
                narrowed[knob] = (now, high) if last_direction > 0 else (low, now)
        return narrowed


def continued(
    streak: Streak | None, target: Knobs, gain: float, min_gain: float, observation: Observation
) -> Streak | None:
    """Start or extend the streak for this step's proposal. A proposal that gains too little ends the streak."""
    if target == observation.knobs or not gain >= min_gain:
        return None
    move = direction(observation.knobs.trainers, target.trainers)
    if streak is None or streak.direction != move:
        streak = Streak(observation.step, move)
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
    repeats_undone_move = history.moving.direction == history.undone_direction
    if repeats_undone_move and observation.step - history.undone_at < guards.undo_rest_steps:
        return "undone_recently"
    # Both the time that the move can still save and the time already lost by not moving must cover its cost.
    # So a load that swings back before that much time is lost causes no move.
    ahead_s = math.inf if observation.remaining_s is None else observation.remaining_s * gain / (1 + gain)
    return "payback" if min(ahead_s, history.moving.forgone_s) < guards.payback_factor * move_s else None


def rate_limited(guards: Guards, now: Knobs, target: Knobs) -> Knobs:
    def near(value: int, wanted: int) -> int:
        factor = guards.max_change_factor
        return clamp(wanted, math.floor(value / factor), math.ceil(value * factor))

    return target._replace(
        batch_groups=near(now.batch_groups, target.batch_groups), concurrency=near(now.concurrency, target.concurrency)
    )


def apply_all(
    policy: Policy, proposal: Proposal, history: History, observation: Observation, move_s: float, highest_limit: int
) -> tuple[Knobs, str | None, History]:
    """Put a proposal that isn't the planner's through every guard. Return the knobs to use, and the guard if any.

    One that predicts no gain is taken to be just worth making, and a role move then need not show that it pays back.
    """
    rules = policy.guards
    now = observation.knobs
    target, guard = _allowed_part(policy, proposal, history, observation, highest_limit)
    is_move = target.trainers != now.trainers
    min_gain = rules.min_move_gain if is_move else rules.min_gain
    gain = proposal.predicted_gain
    if gain is None:
        gain = min_gain
        move_s = 0.0

    if is_move:
        history = replace(history, tuning=None, moving=continued(history.moving, target, gain, min_gain, observation))
        blocking = move_objection(rules, gain, history, observation, move_s)
    else:
        history = replace(history, moving=None, tuning=continued(history.tuning, target, gain, min_gain, observation))
        blocking = objection(rules, gain, history.tuning, observation.step, history.changed_at)
    if target == now:
        return now, guard or "bounds", history
    if blocking:
        return now, blocking, history
    return target, guard, history


def _allowed_part(
    policy: Policy, proposal: Proposal, history: History, observation: Observation, highest_limit: int
) -> tuple[Knobs, str | None]:
    """Clamp a proposal to the range that each guard allows. Also return the last guard that changed it."""
    rules = policy.guards
    now = observation.knobs
    bounds: dict[Knob, tuple[int, int]] = {knob: (now.get(knob), now.get(knob)) for knob in KNOBS}
    bounds |= {knob: policy.bounds(knob, observation.limits) for knob in KNOBS if policy.mode(knob) == "auto"}
    low, high = bounds["max_staleness"]
    bounds["max_staleness"] = low, clamp(highest_limit, low, high)
    not_undone = history.without_reversals(bounds, observation, rules.undo_rest_steps, undone_only=True)
    is_advice = any(policy.mode(knob) == "advise" for knob in now.differences(proposal.target))
    is_urgent = (proposal.predicted_gain or 0) >= rules.urgent_gain
    cooldown_steps = -1 if is_urgent else rules.reverse_after_steps
    spaces = {
        "advise" if is_advice else "bounds": bounds,
        "undone_recently": not_undone,
        "reversal": history.without_reversals(not_undone, observation, cooldown_steps),
    }

    target = proposal.target
    guard = None
    for code, space in spaces.items():
        clamped = Knobs(*(clamp(target.get(knob), *space[knob]) for knob in KNOBS))
        if clamped != target:
            guard = code
        target = clamped
    limited = rate_limited(rules, now, target)
    if limited != target:
        guard = "rate_limit"
    return observation.limits.made_workable(limited), guard
