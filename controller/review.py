"""Checks each change against what followed it, and remembers those that surely lost.

A change of the batch size or the staleness limit is judged by the measured gain in reward a second, and any other by
the tokens trained a second. No formula enters either. A check ends after `guards.verify_steps` steps, or sooner if the
next change would spoil it, so every change gets one.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from controller.decision import Change, Check
from controller.judge import Measurement, Steps, judge_gain, judge_pace
from controller.knobs import Knob, Knobs, direction
from controller.observation import Observation
from controller.policy import Guards
from controller.signals.average import NORMAL_QUANTILE
from controller.space import Setback

LEARNING_KNOBS: tuple[Knob, ...] = ("batch_groups", "max_staleness")


class Step(NamedTuple):
    """One row of the judge's `Steps`."""

    seconds: float
    groups: int
    response_tokens: float
    taught_share: float
    gain: float | None
    gain_error: float | None


class Trial(NamedTuple):
    """A change under review. One that follows before any step was measured is judged together with it."""

    step: int
    origin: Knobs
    target: Knobs
    predicted_gain: float
    by_logic: bool
    before: tuple[Step, ...]
    after: tuple[Step, ...] = ()
    is_cut_short: bool = False

    @property
    def measure(self) -> Literal["gain", "pace"]:
        return "gain" if _changes_learning(self.origin, self.target) else "pace"


@dataclass(frozen=True)
class Review:
    changed_at: int = 0
    recent: tuple[Step, ...] = ()
    """The latest steps under the present knobs."""
    trials: tuple[Trial, ...] = ()
    setbacks: tuple[Setback, ...] = ()

    def is_settled(self, observation: Observation) -> bool:
        """Whether this step shows the present knobs. Groups that were admitted before a change show the old ones."""
        is_timed = 0 < observation.interval_s < 1e9 and observation.batch.groups > 0
        is_moving = observation.moved or observation.move_pending
        return is_timed and not is_moving and observation.step - observation.batch.staleness_mean > self.changed_at

    def after_step(self, observation: Observation, guards: Guards) -> "Review":
        setbacks = tuple(each for each in self.setbacks if observation.step - each.step < guards.undo_rest_steps)
        if not self.is_settled(observation):
            return replace(self, setbacks=setbacks)
        step = _step(observation)
        trials = tuple(each if each.is_cut_short else each._replace(after=(*each.after, step)) for each in self.trials)
        return replace(self, recent=(*self.recent, step)[-guards.verify_steps :], trials=trials, setbacks=setbacks)

    def after_change(self, observation: Observation, change: Change, is_reviewed: bool) -> "Review":
        """A reflex, a resize or an undo is not reviewed, and ends the reviews that are open."""
        now = observation.knobs
        predicted_gain = change.predicted_gain or 0.0
        trials = []
        is_joined = False
        for trial in self.trials:
            together = (1 + trial.predicted_gain) * (1 + predicted_gain) - 1
            if trial.is_cut_short or not is_reviewed:
                trial = trial._replace(is_cut_short=True)
            elif not trial.after:
                trial = trial._replace(target=change.target, predicted_gain=together)
                is_joined = True
            elif trial.measure == "pace" or _changes_learning(now, change.target):
                trial = trial._replace(is_cut_short=True)
            trials.append(trial)
        if is_reviewed and not is_joined:
            by_logic = change.reason == "logic"
            trials.append(Trial(observation.step, now, change.target, predicted_gain, by_logic, self.recent))
        return replace(self, changed_at=observation.step, recent=(), trials=tuple(trials))

    def with_setback(self, setback: Setback) -> "Review":
        return replace(self, setbacks=(*self.setbacks, setback))

    def verdict(self, step: int, guards: Guards) -> tuple[Check | None, "Review"]:
        """Finish the oldest review that is ready."""
        ready = [trial for trial in self.trials if trial.is_cut_short or len(trial.after) >= guards.verify_steps]
        if not ready:
            return None, self
        trial = ready[0]
        measured = _measured(trial)
        check = _check(trial, measured)
        setbacks = self.setbacks
        if measured and _surely_lost(trial, measured):
            setbacks += _setbacks(trial, step, measured, check.message)
        trials = tuple(each for each in self.trials if each is not trial)
        return check, replace(self, trials=trials, setbacks=setbacks)


def _changes_learning(before: Knobs, after: Knobs) -> bool:
    return any(before.get(knob) != after.get(knob) for knob in LEARNING_KNOBS)


def _surely_lost(trial: Trial, measured: Measurement) -> bool:
    """The planner grows the batch as the noise rises, which is just when the gain falls by itself.

    So its changes count as lost only if the run has gone from gaining to losing, which learning doesn't explain.
    """
    if trial.measure == "gain" and not trial.by_logic:
        return measured.high < -1
    return measured.verdict == "hurt"


def _setbacks(trial: Trial, step: int, measured: Measurement, message: str) -> tuple[Setback, ...]:
    """A lost gain is blamed on the knobs that change what a step teaches, and a lost pace on all that changed."""
    knobs = list(trial.origin.differences(trial.target))
    if trial.measure == "gain":
        knobs = [knob for knob in knobs if knob in LEARNING_KNOBS]
    gain = 1 / max(1 + measured.gain, 1e-6) - 1
    setbacks = []
    for knob in knobs:
        last_good = trial.origin.get(knob)
        setbacks.append(Setback(step, knob, last_good, direction(last_good, trial.target.get(knob)), gain, message))
    return tuple(setbacks)


def _check(trial: Trial, measured: Measurement | None) -> Check:
    what = "the gain in reward a second" if trial.measure == "gain" else "the tokens trained a second"
    if measured is None:
        message = f"the change at step {trial.step} can't be judged by {what}"
        if trial.before and trial.after:
            message += f"; a step took {_mean_s(trial.before):.3g} s before it, and {_mean_s(trial.after):.3g} s after"
        return Check(trial.step, trial.predicted_gain, None, message, measure=trial.measure)
    message = (
        f"after the change at step {trial.step}, {what} changed by {measured.gain:+.0%} "
        f"({measured.low:+.0%} to {measured.high:+.0%}), where {trial.predicted_gain:+.0%} was predicted"
    )
    gain, low, high = measured.gain, measured.low, measured.high
    return Check(trial.step, trial.predicted_gain, gain, message, low, high, measured.verdict, trial.measure)


def _measured(trial: Trial) -> Measurement | None:
    if not (trial.before and trial.after):
        return None
    judge = judge_gain if trial.measure == "gain" else judge_pace
    return judge(_table(trial.before), _table(trial.after), NORMAL_QUANTILE)


def _table(steps: tuple[Step, ...]) -> Steps:
    return Steps(*np.array(steps, dtype=float).T)


def _mean_s(steps: tuple[Step, ...]) -> float:
    return sum(step.seconds for step in steps) / len(steps)


def _step(observation: Observation) -> Step:
    batch = observation.batch
    trainer = observation.trainer
    with_gradient = trainer.taught_groups or batch.groups - batch.skipped_groups
    return Step(
        seconds=observation.interval_s,
        groups=observation.loss_groups,
        response_tokens=sum(map(sum, batch.response_tokens)) / max(sum(map(len, batch.response_tokens)), 1),
        taught_share=with_gradient / batch.groups if observation.taught else 0.0,
        gain=trainer.reward_gain,
        gain_error=trainer.reward_gain_error,
    )
