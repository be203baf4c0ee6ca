"""Picks the steps before and after each of a run's changes, for the judge that the controller's review uses too.

Both sides use the same gradient noise scale. If each step used its own estimate, any drift of the estimate would be
credited to the change.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from controller.judge import Measurement, Side, Verdict, judge, recorded_progress
from controller.model.fitting import Array
from controller.model.goodput import unclipped_share
from trimtab.records.decision_record import DecisionRecord
from trimtab.report.resumes import changes_the_steps
from trimtab.report.run import Run

WINDOW_STEPS = 20
FEWEST_STEPS = 5
"""The fewest steps on each side of a change. Over fewer, draining the queue of ready groups looks like a gain."""
NORMAL_QUANTILE_95 = 1.96


@dataclass(frozen=True)
class Effect:
    changes: list[DecisionRecord]
    """The changes that are judged together. There are several if they were too close to be told apart."""
    measured: Measurement | None

    @property
    def verdict(self) -> Verdict | Literal["unmeasured"]:
        return self.measured.verdict if self.measured else "unmeasured"

    @property
    def predicted_gain(self) -> float | None:
        """The predicted gain of a single change. None for several, as a rate limit makes their predictions overlap."""
        return self.changes[0].predicted_gain if len(self.changes) == 1 else None


def effects_of(run: Run) -> list[Effect]:
    steps = _Steps(run)
    bursts: list[list[DecisionRecord]] = []
    of_the_rate = []  # goodput doesn't show what a learning rate earns
    for change in run.changes:
        if change.changes.keys() == {"learning_rate"}:
            of_the_rate.append(Effect([change], None))
        elif bursts and len(steps.between(bursts[-1][-1].step, change.step)) < FEWEST_STEPS:
            bursts[-1].append(change)
        else:
            bursts.append([change])
    edges = [0, *(change.step for burst in bursts for change in (burst[0], burst[-1])), run.last_step]
    quiet = [steps.between(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    effects = [
        Effect(burst, steps.compare(burst[0].step, before[-WINDOW_STEPS:], after[:WINDOW_STEPS]))
        for burst, (before, after) in zip(bursts, pairwise(quiet), strict=True)
    ]
    return sorted(effects + of_the_rate, key=lambda effect: effect.changes[0].step)


class _Steps:
    def __init__(self, run: Run) -> None:
        self._run = run
        numbers = run.column("step")
        self._numbers = numbers.tolist()
        self._resumed_at = sorted(resume.step for resume in run.resumes if resume.step is not None)
        self._resumed_somewhere = any(resume.step is None and changes_the_steps(resume) for resume in run.resumes)
        self._resumes_before = np.searchsorted(self._resumed_at, numbers)
        disturbed = [fault.step + later for fault in run.faults for later in (0, 1)]
        disturbed += [step + 1 for step in self._resumed_at]
        timed = (run.interval_s > 0) & (run.groups > 0)
        self._settled = timed & (run.column("moved") != 1) & ~np.isin(numbers, disturbed)
        self._ess = np.clip(np.nan_to_num(run.column("ess"), nan=1.0), 0.01, 1.0)
        self._slots = np.nan_to_num(run.column("trainers") + run.column("samplers"))
        self._simulated_progress = np.diff(run.column("progress"), prepend=0)

    def between(self, start: int, end: int) -> list[int]:
        """The settled steps in `(start + 1, end]`. The first step after a change fills or drains the pipeline."""
        indices = range(bisect_right(self._numbers, start + 1), bisect_right(self._numbers, end))
        return [index for index in indices if self._settled[index]]

    def compare(self, step: int, before: list[int], after: list[int]) -> Measurement | None:
        """Measures the change at this step, over the steps that have its cluster size and no resume between."""
        if not before or not after or self._resumed_somewhere:
            return None
        slots = self._slots[before[-1]]
        resumes = np.searchsorted(self._resumed_at, step)
        before = [index for index in before if self._slots[index] == slots and self._resumes_before[index] == resumes]
        after = [index for index in after if self._slots[index] == slots and self._resumes_before[index] == resumes]
        progress = self._progress(before + after)
        if progress is None:
            return None
        old = self._side(before, progress[: len(before)])
        new = self._side(after, progress[len(before) :])
        return judge(old, new, FEWEST_STEPS, NORMAL_QUANTILE_95)

    def _side(self, indices: list[int], progress: Array) -> Side:
        run = self._run
        taught_share = run.column("taught_groups")[indices] / run.groups[indices]
        return Side(progress, run.interval_s[indices], run.column("response_tokens_mean")[indices], taught_share)

    def _progress(self, indices: list[int]) -> Array | None:
        run = self._run
        if (self._simulated_progress[indices] > 0).all():
            return self._simulated_progress[indices]
        ess = self._ess[indices]
        unclipped = unclipped_share(np.nan_to_num(run.column("masked_share")[indices]))
        noise = run.column("noise_scale_groups")[indices]
        if (noise > 0).any():
            on_policy = float(np.median((noise * ess)[noise > 0]))
            progress: Array = recorded_progress(run.groups[indices], ess, on_policy)
            return progress * unclipped
        same_batch = len(np.unique(run.column("batch_groups")[indices])) == 1
        return unclipped if same_batch else None
