"""The control loop of a live run, which also knows the prompts and held-out scores, and heeds the watchdog."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from controller.knobs import Knobs
from controller.observation import Observation
from trimtab.config.job import Job
from trimtab.config.policy_file import PolicyFile
from trimtab.config.user_code.logic import load_logic
from trimtab.live.checkpoints.progress import Progress
from trimtab.live.stop_rule import LiveStopRule
from trimtab.scheduling.control_loop import ControlLoop, Listener


def with_skipped_prompts(observation: Observation, stand_ins: Sequence[float], in_file_order: bool) -> Observation:
    """Add the prompts that were skipped. Each counts with a stand-in for its reward, and as if it gained nothing."""
    batch = replace(observation.batch, passed_over_rewards=stand_ins, in_file_order=in_file_order)
    trainer = observation.trainer.diluted(batch.groups / (batch.groups + len(stand_ins)))
    return replace(observation, batch=batch, trainer=trainer)


class LiveControlLoop(ControlLoop):
    def __init__(
        self,
        job: Job,
        start: Progress,
        policy_file: PolicyFile,
        stop_rule: LiveStopRule,
        listeners: Sequence[Listener],
        saves_model: bool,
    ) -> None:
        """A tuning trial saves no model. It is scored over a fixed time, so no collapse or plateau stops it."""
        policy = policy_file.policy
        rate = job.train.learning_rate
        state = start.controller.limited_to(job.train.max_rate_scale).pinned_by(policy, rate, at_once=True)
        super().__init__(policy, state, rate, stop_rule, listeners, load_logic, policy_file.current)
        self.seat_s, self.taken_seat_s = start.seat_s
        self.saves_model = saves_model
        self._step = start.step
        self._in_file_order = not job.data.shuffle
        self._live_stop_rule = stop_rule
        self._evaluation: Mapping[str, Any] | None = None
        self._end_on_plateau()

    @property
    def acts_on_collapse(self) -> bool:
        rules = self.policy.collapse
        return rules.max_rollbacks > 0 or (self.saves_model and rules.stop_after_steps > 0)

    @property
    def stopped_by_collapse(self) -> bool:
        """A dip may pass, so a collapse has to last for some steps."""
        health = self.state.signals.health
        patience = self.policy.collapse.stop_after_steps
        return self.saves_model and bool(health.collapse) and 0 < patience <= self._step - health.collapse_step

    def evaluated(self, evaluation: Mapping[str, Any]) -> None:
        """Keep a record of `evals.jsonl` for the watchdog. A partial score can't be compared with another."""
        if evaluation["reward_mean"] is not None and not evaluation.get("partial"):
            self._evaluation = evaluation

    def after_step(self, observation: Observation) -> Knobs | None:
        observation = with_skipped_prompts(observation, self._live_stop_rule.stand_ins, self._in_file_order)
        self._step = observation.step
        knobs = super().after_step(self._with_held_out(observation))
        self._end_on_plateau()
        return None if self.stopped_by_collapse or self._live_stop_rule.reached else knobs

    def _with_held_out(self, observation: Observation) -> Observation:
        evaluation = self._evaluation
        if not evaluation:
            return observation
        self._evaluation = None
        return replace(
            observation,
            held_out_reward=evaluation["reward_mean"],
            held_out_error=evaluation.get("reward_error"),
            held_out_step=evaluation["step"],
        )

    def _end_on_plateau(self) -> None:
        if self.saves_model:
            self._live_stop_rule.end_on_plateau(self._step, self.state.signals.health)
