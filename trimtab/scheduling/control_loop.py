"""Closes the control loop after each step, live or simulated: checks for the end, asks the controller, and records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Protocol

from controller.control import decide
from controller.decision import Decision
from controller.knobs import Knobs
from controller.logic import Logic
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State
from trimtab.scheduling.forecast import Forecast


class StopRule(Protocol):
    reached: bool
    share: float | None
    """How much of the run is done, if that can be known."""
    schedule_scale: float
    """The factor that the job's schedule puts on the learning rate of the step that is to be counted next."""

    def account(self, observation: Observation) -> dict[str, Any]:
        """Count a step, and return the fields that this kind of run adds to the step's record."""


class Listener(Protocol):
    def step(self, record: dict[str, Any]) -> None: ...

    def decision(self, record: dict[str, Any]) -> None: ...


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
        extra = self._stop_rule.account(observation)
        self.seat_s += observation.knobs.concurrency * (
            observation.slot_s.get("generating", 0) + observation.slot_s.get("blocked", 0)
        )
        self.taken_seat_s += sum(each.sequences / each.steps * each.seconds for each in observation.samplers.decode)
        if share := self._stop_rule.share:
            observation = replace(observation, remaining_s=max(0.0, observation.time_s * (1 - share) / share))
        self.policy = self._current_policy()
        decision, self.state = decide(self.policy, observation, self.state, self._current_logic())
        self.decision, self.decided, self.roll_back_to = decision, decision.after, decision.roll_back_to
        if self._listeners:
            self._tell(
                self._step_record(observation, learning_rate) | extra, self._decision_record(observation, decision)
            )
        return None if self._stop_rule.reached or self.roll_back_to is not None else decision.after

    def _current_logic(self) -> Logic | None:
        """The state in a checkpoint goes only to the first logic that is loaded, and not to one that an edit brings."""
        if (name := self.policy.logic) and (not self._logic or self._logic[0] != name):
            self._logic = name, self._load_logic(name, None if self._logic else self.state.logic_state)
        return self._logic[1] if self._logic else None

    def _tell(self, step: dict[str, Any], decision: dict[str, Any]) -> None:
        for listener in self._listeners:
            listener.step(step)
            if not self._stop_rule.reached or decision["warning"]:
                listener.decision(decision)

    def _step_record(self, observation: Observation, learning_rate: float) -> dict[str, Any]:
        batch, trainer = observation.batch, observation.trainer
        lengths, rollouts = batch.response_tokens, sum(map(len, batch.response_tokens))
        return {
            "step": observation.step,
            "time_s": observation.time_s,
            "interval_s": observation.interval_s,
            "share": self._stop_rule.share,
            "remaining_s": observation.remaining_s,
            **observation.knobs._asdict(),
            "trainers": observation.trainer_ranks,
            "samplers": observation.limits.slots - observation.trainer_ranks,
            "wanted_trainers": observation.knobs.trainers,
            "learning_rate": learning_rate,
            "schedule_scale": observation.schedule_scale,
            "groups": batch.groups,
            "skipped_groups": batch.skipped_groups,
            "taught_groups": trainer.taught_groups,
            "prompt_tokens_mean": batch.prompt_tokens_mean,
            "response_tokens_mean": sum(map(sum, lengths)) / rollouts if rollouts else None,
            "response_tokens": lengths if rollouts else [],
            "staleness_mean": batch.staleness_mean,
            "staleness_max": batch.staleness_max,
            "staleness_counts": batch.staleness_counts,
            "deadline_wait_s": observation.deadline_wait_s,
            "ess": trainer.ess,
            "sequence_ess": trainer.sequence_ess,
            "ess_by_lag": trainer.ess_by_lag,
            "entropy": trainer.entropy,
            "kl": trainer.kl,
            "kl_by_lag": trainer.kl_by_lag,
            **({} if trainer.update_kl is None else {"update_kl": [trainer.update_kl, trainer.update_kl_floor]}),
            "masked_share": trainer.masked_share,
            "truncated_share": trainer.truncated_share,
            **self._estimates_record(),
            "noise_signal": trainer.noise_signal,
            "noise_variance": trainer.noise_variance,
            "computed_tokens": trainer.computed_tokens,
            "train_s": trainer.train_s,
            "publish_s": trainer.publish_s,
            "load_s": observation.samplers.load_s,
            "reward_s": batch.reward_s,
            "scoring_s": batch.scoring_s,
            "reward_workers": observation.limits.reward_workers,
            "lent": observation.lent,
            "moved": observation.moved,
            "move_s": observation.move_s,
            "slot_s": observation.slot_s,
            "decode": [reading._asdict() for reading in observation.samplers.decode],
            "kv_capacity_tokens": observation.limits.kv_capacity_tokens,
            **_episodes_record(observation),
            **self._forecast.record(self.policy, observation, self.state),
            **observation.tally,
        }

    def _estimates_record(self) -> dict[str, Any]:
        """The fields that the controller estimates over many steps."""
        noise, health = self.state.signals.learning.measured_noise(), self.state.signals.health
        trend, trend_error = health.trend() or (None, None)
        return {
            "noise_scale_groups": noise and noise.groups,
            "noise_is_lower_bound": noise and noise.is_lower_bound,
            "noise_low_groups": noise and noise.low,
            "noise_high_groups": noise.high if noise and not noise.is_lower_bound else None,
            "reward_trend": trend,
            "reward_trend_error": trend_error,
            "collapsed": bool(health.collapse) if health.reward.samples else None,
            "rollbacks": self.state.rollbacks,
        }

    def _decision_record(self, observation: Observation, decision: Decision) -> dict[str, Any]:
        """A change of the learning rate is recorded in the job's units, and not as multiples of its rate."""
        rate, change = self._learning_rate, decision.rate_change
        before, after = decision.before._asdict(), decision.after._asdict()
        if observation.episodes:
            before["episodes"], after["episodes"] = observation.episodes, decision.episodes or observation.episodes
        if decision.slots:
            before["slots"], after["slots"] = observation.limits.slots, decision.slots
        return {key: value for key, value in vars(decision).items() if key not in ("episodes", "slots")} | {
            "before": before,
            "after": after,
            "rate_change": change and change._replace(before=change.before * rate, after=change.after * rate)._asdict(),
            "check": decision.check and decision.check._asdict(),
        }


def _episodes_record(observation: Observation) -> dict[str, Any]:
    """The fields that a step has only with an environment. The means are over the episodes that it trained on."""
    if not (episodes := [episode for group in observation.batch.episodes for episode in group]):
        return {}
    return {
        "episodes": observation.episodes,
        "max_episodes": observation.limits.max_episodes,
        "peak_episodes": observation.peak_episodes,
        "episode_limit_s": observation.episode_limit_s,
        "turns_mean": fmean(episode.turns for episode in episodes),
        "turns_max": max(episode.turns for episode in episodes),
        "observation_tokens_mean": fmean(episode.observation_tokens for episode in episodes),
        "environment_wait_s": fmean(sum(episode.waits_s) for episode in episodes),
        "environment_wait_max_s": max(sum(episode.waits_s) for episode in episodes),
        "call_waits_s": [round(seconds, 3) for episode in episodes for seconds in episode.calls_s],
        "tool_calls": sum(episode.tool_calls for episode in episodes),
        "tool_errors": sum(episode.tool_errors for episode in episodes),
    }
