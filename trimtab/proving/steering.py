"""The two ways to steer a run on the proving ground: by a policy, which may roll it back, or not at all."""

from collections.abc import Sequence
from typing import NamedTuple

from controller.knobs import Knobs
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State
from controller.watchdog.health import Health
from trainer.shards import Shard
from trimtab.config.user_code.logic import load_logic
from trimtab.proving.learner import JobLearner
from trimtab.scheduling.control_loop import ControlLoop, Listener

LENDING_PAYBACK = 2.0
"""Fixed settings lend the trainer's slots only if its expected wait is this many times the cost."""
KEEP_EVERY_STEPS = 10
KEPT_BYTES = 2**29
"""Snapshots take no more memory than this, except that there is always room for two."""


class Kept(NamedTuple):
    tensors: Shard
    state: State
    knobs: Knobs


class Controlled(ControlLoop):
    def __init__(
        self, policy: Policy, knobs: Knobs, state: State, learner: JobLearner, listeners: Sequence[Listener]
    ) -> None:
        super().__init__(policy, state, learner.learning_rate, learner, listeners, load_logic)
        self._learner = learner
        self._kept: dict[int, Kept] = {}
        self._most_kept = max(2, KEPT_BYTES // learner.model.state_bytes)
        self._keep(0, knobs)

    def after_step(self, observation: Observation) -> Knobs | None:
        knobs = super().after_step(self._learner.completed(observation))
        self._learner.scoreboard.gain = self.state.signals.gain_sum
        if knobs and observation.step % KEEP_EVERY_STEPS == 0:
            self._keep(observation.step, knobs)
        return knobs

    def roll_back(self) -> Knobs:
        """Go back to the last kept step that was healthy, and return its knobs."""
        assert self.roll_back_to is not None
        good = self._last_kept(self.roll_back_to)
        kept = self._kept[good]
        self._kept = {good: kept}
        self._learner.model.restore(kept.tensors)
        self._learner.scoreboard.gain = kept.state.signals.gain_sum
        self.state = kept.state.rolled_back(self.state.rollbacks, self.state.rate_cap)
        self.roll_back_to = self.decision = None
        return kept.knobs

    def _keep(self, step: int, knobs: Knobs) -> None:
        """Steps since the last healthy one may yet prove healthy, so the older of them are never replaced."""
        if self.state.rollbacks >= self.policy.collapse.max_rollbacks:
            self._kept = {}
            return
        good = self._last_kept(self.state.signals.health.healthy_step)
        self._kept = {at: kept for at, kept in self._kept.items() if at >= good}
        if len(self._kept) < self._most_kept:
            self._kept[step] = Kept(self._learner.model.snapshot(), self.state, knobs)

    def _last_kept(self, step: int) -> int:
        return max((at for at in self._kept if at <= step), default=min(self._kept, default=0))


class Fixed:
    """Keeps the knobs and the job's learning rate. It has no controller, so no change to that can change its runs."""

    policy = Policy()
    learning_rate_scale = 1.0
    new_slots = None
    episodes = None  # as many as the scenario allows

    def __init__(self, knobs: Knobs, learner: JobLearner) -> None:
        self.min_lend_groups = 0.0
        self._knobs = knobs
        self._learner = learner
        self._health = Health()  # only for the sum of the gain

    def after_step(self, observation: Observation) -> Knobs | None:
        observation = self._learner.completed(observation)
        self._learner.account(observation)
        self._health = self._health.observe(observation)
        scoreboard = self._learner.scoreboard
        scoreboard.gain = scoreboard.gain.observe(observation, self._health.reward)
        payback_s = LENDING_PAYBACK * self._learner.conditions.costs.lend_s
        self.min_lend_groups = observation.groups_in(payback_s)
        return self._knobs
