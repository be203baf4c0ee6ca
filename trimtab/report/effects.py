"""Judges whether a change helped, by comparing the goodput of the steps after it and before it.

Both sides use the same gradient noise scale. If each step used its own estimate, any drift of the estimate would be
credited to the change.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from controller.model.fitting import Array
from trimtab.report.records import Decision
from trimtab.report.run import Run

WINDOW_STEPS = 20
FEWEST_STEPS = 5
"""The fewest steps on each side of a change. Over fewer, draining the queue of ready groups looks like a gain."""
SMALLEST_EFFECT = 0.01

Verdict = Literal["helped", "hurt", "unclear", "unmeasured"]


@dataclass(frozen=True)
class Measurement:
    """The measured effect of a change. Each field is a share: 0.1 means 10% more after than before."""

    gain: float
    low: float
    high: float
    """The ends of the gain's 95% interval."""
    length_change: float

    @property
    def verdict(self) -> Verdict:
        """The verdict, which must be true both as measured and after scaling by the change in response length.

        Longer responses may slow a run in full proportion to their growth, or not at all.
        """
        stretches = (1.0, 1 + self.length_change)
        if (1 + self.low) * min(stretches) > 1 + SMALLEST_EFFECT:
            return "helped"
        return "hurt" if (1 + self.high) * max(stretches) < 1 - SMALLEST_EFFECT else "unclear"


@dataclass(frozen=True)
class Effect:
    changes: list[Decision]
    """The changes that are judged together. There are several if they were too close to be told apart."""
    measured: Measurement | None

    @property
    def verdict(self) -> Verdict:
        return self.measured.verdict if self.measured else "unmeasured"

    @property
    def predicted_gain(self) -> float | None:
        """The predicted gain of a single change. None for several, as a rate limit makes their predictions overlap."""
        return self.changes[0].predicted_gain if len(self.changes) == 1 else None


def effects_of(run: Run) -> list[Effect]:
    steps = _Steps(run)
    bursts: list[list[Decision]] = []
    of_the_rate = []  # goodput doesn't show what a learning rate earns
    for change in run.changes:
        if change.changed == ["learning_rate"]:
            of_the_rate.append(Effect([change], None))
        elif bursts and len(steps.between(bursts[-1][-1].step, change.step)) < FEWEST_STEPS:
            bursts[-1].append(change)
        else:
            bursts.append([change])
    edges = [0, *(change.step for burst in bursts for change in (burst[0], burst[-1])), run.last_step]
    quiet = [steps.between(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    effects = [
        Effect(burst, steps.compare(before[-WINDOW_STEPS:], after[:WINDOW_STEPS]))
        for burst, (before, after) in zip(bursts, pairwise(quiet), strict=True)
    ]
    return sorted(effects + of_the_rate, key=lambda effect: effect.changes[0].step)


class _Steps:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._numbers = [step.step for step in run.steps]
        faulty = {fault.step + later for fault in run.faults for later in (0, 1)}
        usable = (run.interval_s > 0) & (run.groups > 0)
        self._settled = usable & np.array([not (s.moved or s.step in faulty) for s in run.steps], dtype=bool)
        self._ess = np.clip(np.nan_to_num(run.column("ess"), nan=1.0), 0.01, 1.0)
        self._noise = run.column("noise_scale_groups")
        self._lengths = run.column("response_tokens_mean")
        self._slots = np.nan_to_num(run.column("trainers") + run.column("samplers"))
        self._simulated_progress = np.diff(run.column("progress"), prepend=0)

    def between(self, start: int, end: int) -> list[int]:
        """The settled steps in `(start + 1, end]`. The first step after a change fills or drains the pipeline."""
        indices = range(bisect_right(self._numbers, start + 1), bisect_right(self._numbers, end))
        return [index for index in indices if self._settled[index]]

    def compare(self, before: list[int], after: list[int]) -> Measurement | None:
        if not before or not after:
            return None
        # Compare only steps with the same number of slots, since the controller doesn't resize the cluster.
        slots = self._slots[before[-1]]
        before, after = ([index for index in side if self._slots[index] == slots] for side in (before, after))
        if min(len(before), len(after)) < FEWEST_STEPS or (progress := self._progress(before + after)) is None:
            return None
        old, old_scatter = _rate(progress[: len(before)], self._run.interval_s[before])
        new, new_scatter = _rate(progress[len(before) :], self._run.interval_s[after])
        freedom = len(before) + len(after) - 2
        error = math.sqrt((old_scatter + new_scatter) / freedom * (1 / len(before) + 1 / len(after)))
        spread = math.exp(_student_95(freedom) * error)
        old_length, new_length = self._lengths[before].mean(), self._lengths[after].mean()
        stretch = float(new_length / old_length) if old_length > 0 and new_length > 0 else 1.0
        return Measurement(new / old - 1, new / old / spread - 1, new / old * spread - 1, stretch - 1)

    def _progress(self, indices: list[int]) -> Array | None:
        if (self._simulated_progress[indices] > 0).all():
            return self._simulated_progress[indices]
        groups, ess, noise = self._run.groups[indices], self._ess[indices], self._noise[indices]
        if (known := noise > 0).any():
            on_policy = float(np.median((noise * ess)[known]))
            return groups / (groups + on_policy / ess)
        same_batch = len({self._run.steps[index].batch_groups for index in indices}) == 1
        return np.ones(len(indices)) if same_batch else None


def _rate(progress: Array, seconds: Array) -> tuple[float, float]:
    """Progress a second, and the sum of the steps' squared deviations from that rate, relative to a mean step."""
    rate = progress.sum() / seconds.sum()
    return float(rate), float((((progress - rate * seconds) / progress.mean()) ** 2).sum())


def _student_95(freedom: int) -> float:
    """The two-sided 95% point of Student's t, within 1% from 4 degrees of freedom up."""
    return 1.96 + 2.4 / freedom + 4 / freedom**2
