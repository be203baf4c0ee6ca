"""Measures what a whole run gained over its starting settings, as far as one run can show that.

The starting settings ran only until the first change. Their pace is known from those steps, and is carried over the
rest of the run, with an interval that widens as the work drifts. What they would have taught later is never known,
because the gain rises and falls by itself as a model learns. So a run that changed its batch, limit or rate gets a
pace, but no verdict.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from controller.judge import Measurement, Verdict
from trimtab.monitoring.formatting import counted
from trimtab.report.effects import FEWEST_STEPS, LEARNING_SETTINGS, Effect, Timeline, touches_pace
from trimtab.report.resumes import changes_the_steps
from trimtab.report.run import Run
from trimtab.report.words import listed

NOTABLE_DRIFT = 1.25


@dataclass(frozen=True)
class Overall:
    pace: Measurement | None
    """How much sooner the run got through its groups than the starting settings would have, with the changes' costs."""
    doubt: str
    """Why there is no pace, or else what limits its precision."""
    learning_settings: list[str]
    """Those that changed."""

    @property
    def measured(self) -> Measurement | None:
        """The gain in the speed of learning. It is that of the pace, if every group taught what it would have."""
        return None if self.learning_settings else self.pace

    @property
    def verdict(self) -> Verdict | Literal["unmeasured"]:
        return self.measured.verdict if self.measured else "unmeasured"

    @property
    def why_not(self) -> str | None:
        """Why the run can't tell whether it gained, if it can't."""
        if self.learning_settings:
            names = listed([f"the {LEARNING_SETTINGS[setting]}" for setting in self.learning_settings])
            return f"{names} changed, and with that what a group teaches"
        return None if self.verdict in ("helped", "hurt") else self.doubt


def overall_of(run: Run, effects: Sequence[Effect]) -> Overall:
    changed = {setting for change in run.changes for setting in change.changes}
    pace, doubt = _pace(run)
    seen_at_a_change = {effect.pace.verdict for effect in effects if effect.pace}
    if pace and pace.verdict not in ("unclear", *seen_at_a_change):  # the machine itself may have changed its speed
        pace = replace(pace, low=min(pace.low, 0.0), high=max(pace.high, 0.0))
        doubt = "no change showed such an effect when it was made"
    return Overall(pace, doubt, [setting for setting in LEARNING_SETTINGS if setting in changed])


def _pace(run: Run) -> tuple[Measurement | None, str]:
    first_change = next((change.step for change in run.changes if touches_pace(change)), None)
    if first_change is None:
        return None, "no setting that moves the pace changed" if run.changes else "no setting changed"
    if any(map(changes_the_steps, run.resumes)):
        return None, "a resume changed the job"
    timeline = Timeline(run)
    if len(np.unique(timeline.slots)) > 1:
        return None, "the number of slots changed"
    before = timeline.settled(0, first_change)
    if len(before) < 2:
        return None, f"the starting settings ran for only {counted(first_change, 'step')}, with the warm-up"
    # A role move is the controller's cost. Any other pause, as for an evaluation, would have come under any settings.
    counts = timeline.timed & ((run.column("moved") != 1) | _in_a_role_move(run))
    after = np.flatnonzero(counts & (run.column("step") > first_change))
    if len(after) < FEWEST_STEPS:
        return None, "too few steps followed the first change"
    found = timeline.pace(before, after)
    if found is None:
        return None, "too many groups had nothing to teach, so later steps did other work than the first"
    share = float(run.interval_s[after][run.column("taught_groups")[after] > 0].sum()) / run.elapsed_s
    whole = replace(found, gain=share * found.gain, low=share * found.low, high=share * found.high)
    return whole, f"the starting settings were timed for {counted(len(before), 'step')}{_drift(found)}"


def _in_a_role_move(run: Run) -> NDArray[np.bool_]:
    trainers = run.column("trainers")
    pending = np.abs(run.column("wanted_trainers") - trainers) > 0
    moving: NDArray[np.bool_] = pending | (run.column("move_s") > 0) | (np.diff(trainers, prepend=trainers[0]) != 0)
    return moving


def _drift(found: Measurement) -> str:
    drifts = {"the responses' length": found.length_change, "the share of groups with a gradient": found.taught_change}
    notable = [
        f"{what} changed by {change:+.0%}"
        for what, change in drifts.items()
        if not 1 / NOTABLE_DRIFT < 1 + change < NOTABLE_DRIFT
    ]
    return f", after which {listed(notable)}" if notable else ""
