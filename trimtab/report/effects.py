"""Picks the steps before and after each of a run's changes, for the judge that the controller's review uses too."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from controller.judge import Measurement, Steps, Verdict, judge_gain, judge_pace
from trimtab.monitoring.formatting import NORMAL_QUANTILE_95
from trimtab.records.decision_record import DecisionRecord
from trimtab.report.resumes import changes_the_steps
from trimtab.report.run import Run

LEARNING_SETTINGS = {"batch_groups": "batch", "max_staleness": "staleness limit", "learning_rate": "learning rate"}
"""The settings that change what a group teaches, with their names in a sentence."""
WINDOW_STEPS = 20
FEWEST_STEPS = 5
"""The fewest steps after a change. Over fewer, draining the queue of ready groups looks like a gain."""
SAME_WORK_FACTOR = 2.0
"""Beyond this change in the share of groups with a gradient, two sides don't do the same work, and no pace is given."""

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Effect:
    changes: list[DecisionRecord]
    """The changes that are judged together. There are several if they were too close to be told apart."""
    pace: Measurement | None
    """Of the work done a second."""
    gain: Measurement | None
    """Of the measured gain a second. Only a change of what a group teaches has it."""

    @property
    def measure(self) -> Literal["pace", "gain"]:
        """Which of the two `measured` is."""
        return "gain" if self.gain else "pace"

    @property
    def measured(self) -> Measurement | None:
        return self.gain or self.pace

    @property
    def verdict(self) -> Verdict | Literal["unmeasured"]:
        """The pace alone can't show that a change of what a group teaches has helped or hurt."""
        if self.measured is None:
            return "unmeasured"
        return "unclear" if touches_learning(self.changes) and not self.gain else self.measured.verdict

    @property
    def predicted_gain(self) -> float | None:
        """The predicted gain of a single change. None for several, as a rate limit makes their predictions overlap."""
        return self.changes[0].predicted_gain if len(self.changes) == 1 else None


def touches_learning(changes: list[DecisionRecord]) -> bool:
    return any(setting in LEARNING_SETTINGS for change in changes for setting in change.changes)


def touches_pace(change: DecisionRecord) -> bool:
    return change.changes.keys() != {"learning_rate"}


def effects_of(run: Run) -> list[Effect]:
    """Changes of the rate alone are grouped apart, so that they don't cut short the timing of other changes."""
    timeline = Timeline(run)
    of_pace = [change for change in run.changes if touches_pace(change)]
    of_rate = [change for change in run.changes if not touches_pace(change)]
    pace_steps = [change.step for change in of_pace]
    all_steps = [change.step for change in run.changes]
    effects = []
    for burst in (*_bursts(of_pace, timeline), *_bursts(of_rate, timeline)):
        pace = timeline.pace_around(burst, pace_steps) if touches_pace(burst[0]) else None
        gain = timeline.gain_around(burst, all_steps) if touches_learning(burst) else None
        effects.append(Effect(burst, pace, gain))
    return sorted(effects, key=lambda effect: effect.changes[0].step)


def _bursts(changes: list[DecisionRecord], timeline: "Timeline") -> list[list[DecisionRecord]]:
    bursts: list[list[DecisionRecord]] = []
    for change in changes:
        if bursts and len(timeline.settled(bursts[-1][-1].step, change.step)) < FEWEST_STEPS:
            bursts[-1].append(change)
        else:
            bursts.append([change])
    return bursts


class Timeline:
    """Knows which of a run's steps may be compared. Steps are given by their indices in the run's columns."""

    def __init__(self, run: Run) -> None:
        self._run = run
        numbers = run.column("step")
        self._numbers = numbers.tolist()
        resumed_at = sorted(resume.step for resume in run.resumes if resume.step is not None)
        rolled_back = np.diff(np.nan_to_num(run.column("rollbacks")), prepend=0) > 0
        disturbed = [fault.step + later for fault in run.faults for later in (0, 1)]
        disturbed += [step + 1 for step in resumed_at]
        self.timed = (run.interval_s > 0) & (run.groups > 0) & ~np.isin(numbers, disturbed) & ~rolled_back
        """Whether each step's time is known, and has no fault, resume or rollback in it."""
        self.slots = np.nan_to_num(run.column("trainers") + run.column("samplers"))
        self._settled = self.timed & (run.column("moved") != 1)
        self._attempts = np.searchsorted(resumed_at, numbers) + np.cumsum(rolled_back)
        self._resumed_somewhere = any(resume.step is None and changes_the_steps(resume) for resume in run.resumes)
        self._taught_share = run.column("taught_groups") / np.maximum(run.groups, 1)

    def settled(self, start: int, end: int) -> Indices:
        """The undisturbed steps in `(start + 1, end]`. The first step after a change fills or drains the pipeline."""
        indices = np.arange(bisect_right(self._numbers, start + 1), bisect_right(self._numbers, end))
        return indices[self._settled[indices]]

    def steps(self, indices: Indices) -> Steps:
        run = self._run
        return Steps(
            seconds=run.interval_s[indices],
            groups=run.groups[indices],
            response_tokens=run.column("response_tokens_mean")[indices],
            taught_share=self._taught_share[indices],
            gain=run.column("reward_gain")[indices],
            gain_error=run.column("reward_gain_error")[indices],
        )

    def pace(self, before: Indices, after: Indices) -> Measurement | None:
        found = judge_pace(self.steps(before), self.steps(after), NORMAL_QUANTILE_95)
        same_work = found and 1 / SAME_WORK_FACTOR < 1 + found.taught_change < SAME_WORK_FACTOR
        return found if same_work else None

    def pace_around(self, burst: list[DecisionRecord], changed_at: list[int]) -> Measurement | None:
        before, after = self._around(burst, changed_at, by_lag=False)
        if len(after) < FEWEST_STEPS:
            return None
        return self.pace(before, after)

    def gain_around(self, burst: list[DecisionRecord], changed_at: list[int]) -> Measurement | None:
        before, after = self._around(burst, changed_at, by_lag=True)
        if min(len(before), len(after)) < FEWEST_STEPS:
            return None
        return judge_gain(self.steps(before), self.steps(after), NORMAL_QUANTILE_95)

    def _around(self, burst: list[DecisionRecord], changed_at: list[int], by_lag: bool) -> tuple[Indices, Indices]:
        """The steps on each side, as far as the next change, on a cluster of one size and with no resume between."""
        first = burst[0].step
        last = burst[-1].step
        earlier = bisect_right(changed_at, first - 1)
        later = bisect_right(changed_at, last)
        start = changed_at[earlier - 1] if earlier else 0
        end = changed_at[later] if later < len(changed_at) else self._run.last_step
        before = self._made_by_their_settings(start, first, by_lag)[-WINDOW_STEPS:]
        after = self._made_by_their_settings(last, end, by_lag)[:WINDOW_STEPS]
        if not len(before) or self._resumed_somewhere:
            return before[:0], after[:0]
        slots = self.slots[before[-1]]
        attempt = self._attempts[max(0, bisect_right(self._numbers, first) - 1)]
        before = before[(self.slots[before] == slots) & (self._attempts[before] == attempt)]
        after = after[(self.slots[after] == slots) & (self._attempts[after] == attempt)]
        return before, after

    def _made_by_their_settings(self, start: int, end: int, by_lag: bool) -> Indices:
        """A step's gain describes as many earlier steps as its lag, so with `by_lag` those must come after `start`."""
        indices = self.settled(start, end)
        if not by_lag:
            return indices
        lags = np.nan_to_num(self._run.column("staleness_mean")[indices])
        return indices[self._run.column("step")[indices] - lags > start]
