"""Names what limits a run, from its step records.

A run goes as fast as its trainers take steps, so the question is what they do when they aren't training. Idle ratios
alone mislead: both roles look busy during a slow weight sync, and both look idle under a tight staleness limit.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from controller.explain import SATURATED
from trimtab.records.step_record import StepRecord

CODES = (
    "sampling",
    "stragglers",
    "staleness_limit",
    "rewards",
    "environment",
    "weight_sync",
    "switching",
    "training",
    "balanced",
    "unknown",
)
RECENT_STEPS = 20
"""The number of recent steps from which the current bottleneck is judged."""
NOTABLE_WAIT = 0.1
"""Trainers count as waiting when they have no batch for at least this share of the time."""
NOTABLE_OVERHEAD = 0.2
"""The share of the time at which weight sync or role moves count as the bottleneck. Every step has some sync."""
NOTABLE_IDLE = 0.25
"""Samplers have spare capacity when at least this share of their time, or of their seats, is unused."""


class Shares(NamedTuple):
    """Shares of a run's time. The last two describe the samplers, and are None if the records lack the data."""

    training: float
    waiting: float
    """The trainers had no batch. This includes time in which they were lent to sampling."""
    deadlines: float
    """The part of `waiting` in which a full batch was ready, but a group at the staleness limit was unfinished."""
    syncing: float
    switching: float
    scoring: float
    """How long a group waits for its rewards, as a share of a step."""
    scorers_busy: float
    """The share of their time for which the reward workers are at work."""
    short_of_episodes: float
    """Seats stood empty because no more episodes were allowed."""
    longest_wait: float
    """How long a step's slowest episode waited for its environment, as a share of the time that the limit gives it."""
    samplers_idle: float | None
    seats_empty: float | None


def bottleneck(steps: Sequence[StepRecord]) -> tuple[str, str]:
    """Returns one of `CODES`, and a sentence with the evidence. Steps without timings are left out."""
    shares = _shares(steps)
    if shares is None:
        return "unknown", "No step has been timed yet."
    waiting = shares.waiting if shares.waiting >= NOTABLE_WAIT else 0.0
    if waiting and shares.short_of_episodes > waiting / 2:
        key = "environment.max_episodes" if steps[-1].episodes == steps[-1].max_episodes else "`episodes`"
        few = f"the trainers wait {waiting:.0%} of the time, with too few episodes in flight"
        return "environment", f"The environment limits the run: {few}. Raise {key}."
    if shares.syncing >= max(NOTABLE_OVERHEAD, waiting, shares.switching):
        return "weight_sync", f"Weight sync limits the run: it takes {shares.syncing:.0%} of the time."
    if shares.switching >= max(NOTABLE_OVERHEAD, waiting):
        return "switching", f"Role moves limit the run: the trainers stand still {shares.switching:.0%} of the time."
    return _why_trainers_wait(shares, steps[-1].number("samplers") == 0) if waiting else _with_trainers_fed(shares)


def _why_trainers_wait(shares: Shares, colocated: bool) -> tuple[str, str]:
    wait, idle = f"the trainers wait {shares.waiting:.0%} of the time", shares.samplers_idle or 0.0
    if shares.scorers_busy >= SATURATED:
        busy = f"the reward workers are busy {shares.scorers_busy:.0%} of it"
        return "rewards", f"Rewards limit the run: {wait}, and {busy}. Raise reward.workers."
    if idle >= NOTABLE_IDLE and shares.scoring > shares.waiting / 2:
        return "rewards", f"Rewards limit the run: {wait}, and scoring a group takes {shares.scoring:.0%} of a step."
    if shares.longest_wait > 1 / 2 and (shares.deadlines > shares.waiting / 2 or idle >= NOTABLE_IDLE):
        slow = "for slow calls that reach the staleness limit. Raise that limit, or speed up those calls"
        return "environment", f"The environment limits the run: {wait}, {slow}."
    if colocated:
        turns = f"the slots take turns, and sample {shares.waiting:.0%} of the time"
        return "sampling", f"Sampling limits the run: {turns}."
    if shares.deadlines > shares.waiting / 2:
        return "stragglers", f"Stragglers limit the run: {wait}, mostly for long responses at the staleness limit."
    if idle >= NOTABLE_IDLE:
        both = f"{wait} and the samplers {idle:.0%}"
        return "staleness_limit", f"The staleness limit makes the roles take turns: {both}."
    return "sampling", f"Sampling limits the run: {wait} for rollouts."


def _with_trainers_fed(shares: Shares) -> tuple[str, str]:
    busy = f"the trainers compute {shares.training:.0%} of the time"
    if (idle := shares.samplers_idle or 0.0) >= NOTABLE_IDLE:
        return "training", f"Training limits the run: {busy}, and the samplers are idle {idle:.0%} of it."
    if (empty := shares.seats_empty or 0.0) >= NOTABLE_IDLE:
        return "training", f"Training limits the run: {busy}, and {empty:.0%} of the samplers' seats are empty."
    if shares.samplers_idle is None:
        return "training", f"Training limits the run: {busy}."
    return "balanced", f"Sampling and training are in balance: {busy}, and the samplers are kept busy."


def _shares(records: Sequence[StepRecord]) -> Shares | None:
    timed = [
        (step, interval_s)
        for step, interval_s in zip(records, _intervals_s(records), strict=False)
        if interval_s > 0 and step.number("train_s") is not None
    ]
    if not timed:
        return None
    steps, wall_s = [step for step, _ in timed], sum(interval_s for _, interval_s in timed)

    def share(key: str) -> float:
        return min(1.0, _sum(step.number(key) for step in steps) / wall_s)

    waiting = max(0.0, 1 - share("train_s") - share("publish_s") - share("move_s"))
    # The samplers' pause to load weights delays a run only while the trainers are waiting for samples.
    syncing = min(1.0, share("publish_s") + min(share("load_s"), waiting))
    return Shares(
        share("train_s"),
        waiting,
        min(waiting, share("deadline_wait_s")),
        syncing,
        share("move_s"),
        share("reward_s"),
        min(1.0, _sum(map(_scorers_s, steps)) / wall_s),
        share("episode_limit_s"),
        _sum(map(_longest_wait_a_step_s, steps)) / wall_s,
        *_unused_by_samplers(steps),
    )


def _scorers_s(step: StepRecord) -> float | None:
    """The time that each reward worker spent on a step's groups."""
    groups = step.number("groups")
    if groups is None or step.scoring_s is None or not step.reward_workers:
        return None
    return groups * step.scoring_s / step.reward_workers


def _longest_wait_a_step_s(step: StepRecord) -> float | None:
    limit = step.number("max_staleness")
    if limit is None or step.environment_wait_max_s is None:
        return None
    return step.environment_wait_max_s / max(1, limit)


def _unused_by_samplers(steps: Sequence[StepRecord]) -> tuple[float | None, float | None]:
    """The share of the samplers' time with no rollout, and the share of their seats that were empty."""
    up_s = idle_s = seat_s = taken_seat_s = 0.0
    for step in steps:
        seconds = _sum([step.slot_s.get("generating"), step.slot_s.get("blocked")])
        up_s += seconds
        idle_s += _sum([step.slot_s.get("blocked")])
        concurrency = step.number("concurrency")
        if concurrency is not None and step.decode:
            seat_s += seconds * concurrency
            taken_seat_s += sum(each.sequences / each.steps * each.seconds for each in step.decode)
    return idle_s / up_s if up_s else None, max(0.0, 1 - taken_seat_s / seat_s) if seat_s else None


def _intervals_s(steps: Sequence[StepRecord]) -> Iterable[float]:
    """Yields each step's duration, or 0 where the records don't give it."""
    last_end_s = None
    for step in steps:
        start_s = 0.0 if step.number("step") == 1 else last_end_s
        end_s = step.number("time_s")
        if (interval_s := step.number("interval_s")) is not None:
            yield interval_s
        else:
            yield 0.0 if start_s is None or end_s is None else end_s - start_s
        last_end_s = end_s


def _sum(values: Iterable[float | None]) -> float:
    return float(sum(value for value in values if value is not None and math.isfinite(value)))
