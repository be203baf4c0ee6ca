"""Closes the control loop after each step, live or simulated: checks for the end, asks the controller, and records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from controller.control import decide
from controller.decision import Decision
from controller.knobs import Knobs
from controller.logic import Logic
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.step_record import StepRecord
from trimtab.scheduling.forecast import Forecast
from trimtab.scheduling.recording import decision_record, step_record


class StopRule(Protocol):
    reached: bool
    share: float | None
    """How much of the run is done, if that can be known."""
    schedule_scale: float
    """The factor that the job's schedule puts on the learning rate of the step that is to be counted next."""

    def account(self, observation: Observation) -> None:
        """Count a step."""

    def add_to(self, record: StepRecord) -> None:
        """Set the fields that only this kind of run has, in the record of the step that was counted last."""


class Listener(Protocol):
    def step(self, record: StepRecord) -> None: ...

    def decision(self, record: DecisionRecord) -> None: ...


class ControlLoop:
    def __init__(
        self,
        policy: Policy,
        state: State,
        learning_rate: float,
        stop_rule: StopRule,
        listeners: Sequence[Listener],
        load_logic: Callable[[str, str | None], Logic],
        current_policy: Callable[[], Policy] | None = None,
    ) -> None:
        """`load_logic` makes the object that a policy's `logic` names, from that name and any stored state.

        `current_policy` gives the policy for the next decision, which lets a user steer a live run.
        """
        self.policy = policy
        self.state = state
        self._learning_rate = learning_rate
        self._stop_rule = stop_rule
        self._listeners = listeners
        self._load_logic = load_logic
        self._current_policy = current_policy or (lambda: policy)
        self.seat_s = self.taken_seat_s = 0.0
        self.decision: Decision | None = None
        self._logic: tuple[str, Logic] | None = None
        self.decided: Knobs | None = None
        """The last decision, whether or not the run went on to apply it."""
        self.roll_back_to: int | None = None
        """Set if the run has collapsed, and must go back to this step or an earlier one. It stops until it has."""
        self._forecast = Forecast()

    @property
    def learning_rate_scale(self) -> float:
        return self.state.learning_rate_scale

    @property
    def min_lend_groups(self) -> float:
        return self.state.min_lend_groups

    @property
    def episodes(self) -> int | None:
        return self.state.episodes

    @property
    def new_slots(self) -> int | None:
        return self.decision.slots if self.decision else None

    @property
    def bubble_ratio(self) -> float | None:
        """The share of engine seats that stood empty while their engines were awake, as SortedRL defines it."""
        return max(0.0, 1 - self.taken_seat_s / self.seat_s) if self.seat_s else None

    def after_step(self, observation: Observation) -> Knobs | None:
        """Return the knobs to go on with, or None if the run is over."""
        if (schedule_scale := self._stop_rule.schedule_scale) != 1:
            observation = replace(observation, schedule_scale=schedule_scale)
        learning_rate = self._learning_rate * self.learning_rate_scale * schedule_scale
        self._stop_rule.account(observation)
        awake_s = observation.slot_s.get("generating", 0) + observation.slot_s.get("blocked", 0)
        self.seat_s += observation.knobs.concurrency * awake_s
        self.taken_seat_s += sum(each.sequences / each.steps * each.seconds for each in observation.samplers.decode)
        if share := self._stop_rule.share:
            observation = replace(observation, remaining_s=max(0.0, observation.time_s * (1 - share) / share))
        self.policy = self._current_policy()
        self.state = self.state.pinned_by(self.policy, self._learning_rate)
        decision, self.state = decide(self.policy, observation, self.state, self._current_logic())
        self.decision = decision
        self.decided = decision.after
        self.roll_back_to = decision.roll_back_to
        if self._listeners:
            self._record(observation, decision, learning_rate)
        return None if self._stop_rule.reached or self.roll_back_to is not None else decision.after

    def _current_logic(self) -> Logic | None:
        """The state in a checkpoint goes only to the first logic that is loaded, and not to one that an edit brings."""
        name = self.policy.logic
        if name and (not self._logic or self._logic[0] != name):
            self._logic = name, self._load_logic(name, None if self._logic else self.state.logic_state)
        return self._logic[1] if self._logic else None

    def _record(self, observation: Observation, decision: Decision, learning_rate: float) -> None:
        step = step_record(observation, self.state, learning_rate, self._stop_rule.share)
        self._forecast.add_to(step, self.policy, observation, self.state)
        self._stop_rule.add_to(step)
        decided = decision_record(observation, decision, self._learning_rate)
        for listener in self._listeners:
            listener.step(step)
            if not self._stop_rule.reached or decision.warning:
                listener.decision(decided)
