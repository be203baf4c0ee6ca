"""Where a run's time went, in a form that is the same for any framework, and how step records give it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from trimtab.records.step_record import StepRecord


class WaitCauses(NamedTuple):
    """What may have held up the samples. The numbers are shares of the run's time, unless they say otherwise."""

    deadlines: float
    """The part of the wait in which a full batch was ready, but a group at the staleness limit was unfinished."""
    scoring: float
    """How long a group waits for its rewards, as a share of a step."""
    scorers_busy: float
    """The reward workers were at work."""
    short_of_episodes: float
    """Seats stood empty because no more episodes were allowed."""
    at_max_episodes: bool
    """Whether it is the job that allows no more episodes, and not the controller."""
    longest_episode_wait: float
    """How long a step's slowest episode waited for its environment, as a share of the time that the limit gives it."""
    colocated: bool
    """Whether the same slots take turns to sample and to train."""


class Shares(NamedTuple):
    phases: Mapping[str, float]
    """The share of the trainers' time in `training`, in `sampling`, and in any other phase that was timed.

    `sampling` is the time in which they had no batch, even if they were lent to sampling. Of two equal phases, the
    earlier is named as the bottleneck.
    """
    samplers_idle: float | None
    """The share of the samplers' time with no rollout, if it is known."""
    seats_empty: float | None = None
    """The share of their seats that were empty, if it is known."""
    wait_causes: WaitCauses | None = None
    """None if only the phases were timed, as in another framework's log."""


def shares_of(records: Sequence[StepRecord]) -> Shares | None:
    """Steps without timings are left out. Returns None if that leaves none."""
    steps = []
    wall_s = 0.0
    for step, interval_s in zip(records, _intervals_s(records), strict=True):
        if interval_s > 0 and step.number("train_s") is not None:
            steps.append(step)
            wall_s += interval_s
    if not steps:
        return None

    def share(field: str) -> float:
        return min(1.0, _sum(step.number(field) for step in steps) / wall_s)

    waiting = max(0.0, 1 - share("train_s") - share("publish_s") - share("move_s"))
    phases = {
        # The samplers' pause to load weights delays a run only while the trainers are waiting for samples.
        "weight_sync": min(1.0, share("publish_s") + min(share("load_s"), waiting)),
        "switching": share("move_s"),
        "sampling": waiting,
        "training": share("train_s"),
    }
    latest = records[-1]
    causes = WaitCauses(
        deadlines=min(waiting, share("deadline_wait_s")),
        scoring=share("reward_s"),
        scorers_busy=min(1.0, _sum(map(_scorers_s, steps)) / wall_s),
        short_of_episodes=share("episode_limit_s"),
        at_max_episodes=latest.episodes == latest.max_episodes,
        longest_episode_wait=_sum(map(_longest_wait_a_step_s, steps)) / wall_s,
        colocated=latest.number("samplers") == 0,
    )
    return Shares(phases, _samplers_idle(steps), _seats_empty(steps), causes)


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


def _samplers_s(step: StepRecord) -> float:
    """The time that all slots together spent as samplers, with or without a rollout."""
    return _sum([step.slot_s.get("generating"), step.slot_s.get("blocked")])


def _samplers_idle(steps: Sequence[StepRecord]) -> float | None:
    samplers_s = _sum(map(_samplers_s, steps))
    return _sum(step.slot_s.get("blocked") for step in steps) / samplers_s if samplers_s else None


def _seats_empty(steps: Sequence[StepRecord]) -> float | None:
    seat_s = taken_seat_s = 0.0
    for step in steps:
        concurrency = step.number("concurrency")
        if concurrency is not None and step.decode:
            seat_s += _samplers_s(step) * concurrency
            taken_seat_s += sum(each.sequences / each.steps * each.seconds for each in step.decode)
    return max(0.0, 1 - taken_seat_s / seat_s) if seat_s else None


def _intervals_s(steps: Sequence[StepRecord]) -> Iterable[float]:
    """Yields each step's duration, or 0 where the records don't give it."""
    last_end_s = None
    for step in steps:
        start_s = 0.0 if step.number("step") == 1 else last_end_s
        end_s = step.number("time_s")
        interval_s = step.number("interval_s")
        if interval_s is not None:
            yield interval_s
        elif start_s is not None and end_s is not None:
            yield end_s - start_s
        else:
            yield 0.0
        last_end_s = end_s


def _sum(values: Iterable[float | None]) -> float:
    return float(sum(value for value in values if value is not None and math.isfinite(value)))
