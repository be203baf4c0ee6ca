"""Checks each planned change against what followed it, by comparing the goodput measured before and after."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from controller.decision import Check, Proposal
from controller.judge import Measurement, Side, judge
from controller.knobs import Knobs
from controller.model.goodput import Learning
from controller.observation import Observation
from controller.policy import Guards
from controller.signals.average import NORMAL_QUANTILE

FEWEST_STEPS = 3
"""A change is undone only if at least this many steps were measured before it."""


class Step(NamedTuple):
    groups: int
    response_tokens: int
    seconds: float
    lag: float = 0.0
    taught_share: float = 1.0
    """The share of the groups that had a gradient."""


@dataclass(frozen=True)
class Review:
    slots: int = 0
    recent: tuple[Step, ...] = ()
    before: tuple[Step, ...] = ()
    origin: Knobs | None = None
    """The knobs before the change that is under review."""
    predicted_gain: float = 0.0
    changed_at: int = 0
    settling_steps: int = 0
    """The steps to leave out after a change, because their groups were admitted before it."""

    def after_step(self, observation: Observation, guards: Guards) -> "Review":
        slots = observation.limits.slots
        if self.slots not in (0, slots):  # a resized cluster would distort the comparison, so start again
            return Review(slots)
        usable = not observation.moved and 0 < observation.interval_s < 1e9 and observation.batch.groups
        if self.settling_steps or not usable:
            return replace(self, slots=slots, recent=(), settling_steps=max(0, self.settling_steps - 1))
        step = Step(
            groups=observation.loss_groups,
            response_tokens=sum(map(sum, observation.batch.response_tokens)),
            seconds=observation.interval_s,
            lag=observation.batch.staleness_mean,
            taught_share=_taught_share(observation),
        )
        return replace(self, slots=slots, recent=(*self.recent, step)[-guards.verify_steps :])

    def after_change(self, observation: Observation, predicted_gain: float | None) -> "Review":
        """Start the review of a change. One that comes while another is under review is judged together with it.

        Only planned changes are reviewed, not those that the user asked for, nor probes or undos.
        """
        lag = observation.batch.staleness_mean
        settling = math.ceil(lag) if 0 <= lag < 1e6 else 0
        if predicted_gain is None:
            return Review(self.slots, settling_steps=settling)
        if self.origin:
            together = (1 + self.predicted_gain) * (1 + predicted_gain) - 1
            return replace(self, recent=(), predicted_gain=together, settling_steps=settling)
        return Review(
            self.slots,
            before=self.recent,
            origin=observation.knobs,
            predicted_gain=predicted_gain,
            changed_at=observation.step,
            settling_steps=settling,
        )

    def verdict(self, learning: Learning, guards: Guards) -> tuple[Check | None, Proposal | None, "Review"]:
        """Finish the review once enough steps are measured. The proposal undoes a change that clearly lost goodput."""
        if self.origin is None or len(self.recent) < guards.verify_steps:
            return None, None, self
        before = _side(self.before, learning)
        after = _side(self.recent, learning)
        measured = judge(before, after, fewest_steps=1, normal_quantile=NORMAL_QUANTILE)
        check = self._check(measured)
        measured_enough = np.count_nonzero(before.taught_share > 0) >= min(FEWEST_STEPS, guards.verify_steps)
        if measured and measured_enough and measured.lost_more_than(guards.undo_loss):
            return check, Proposal(self.origin, "undo", check.message), Review(self.slots)
        return check, None, Review(self.slots, self.recent)

    def _check(self, measured: Measurement | None) -> Check:
        gain = None
        if not self.before:
            finding = "came before any step was timed"
        elif measured is None:
            finding = "can't be judged, as too few groups had anything to teach"
        elif not measured.same_lengths:
            finding = f"can't be judged, as lengths changed by {measured.length_change:+.0%}"
        else:
            gain = measured.gain
            interval = f"between {measured.low:+.0%} and {measured.high:+.0%}"
            finding = f"changed goodput by {gain:+.0%} ({interval}), where {self.predicted_gain:+.0%} was predicted"
        message = f"the changes from step {self.changed_at} on {finding}"
        return Check(self.changed_at, self.predicted_gain, gain, message)


def _taught_share(observation: Observation) -> float:
    if not observation.taught:
        return 0.0
    groups = observation.batch.groups
    with_gradient = observation.trainer.taught_groups or groups - observation.batch.skipped_groups
    return with_gradient / groups


def _side(steps: tuple[Step, ...], learning: Learning) -> Side:
    table = np.array(steps, dtype=float).reshape(-1, len(Step._fields))
    groups, tokens, seconds, lags, taught_shares = table.T
    return Side(learning.progress(groups, lags), seconds, tokens / groups, taught_shares)
