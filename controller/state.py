"""What the controller remembers from one step to the next."""

import math
from dataclasses import dataclass, field, replace

from controller.decision import Change
from controller.gate import Gate
from controller.knobs import Knobs, clamp
from controller.model.costs import Costs
from controller.model.goodput import ideal_rate_scale
from controller.observation import Observation
from controller.policy import Policy
from controller.review import Review
from controller.signals.costs import CostSignals
from controller.signals.estimates import Estimates, Signals
from controller.signals.pace import Pace
from controller.sizing import Sizing


@dataclass(frozen=True)
class State:
    start_batch_groups: int
    """The batch size that the job's learning rate was chosen for."""
    learning_rate_scale: float = 1.0
    min_lend_groups: float = 0.0
    """With dedicated samplers, trainer slots are lent only when more groups than this are waiting for seats."""
    signals: Signals = field(default_factory=Signals)
    gate: Gate = field(default_factory=Gate)
    review: Review = field(default_factory=Review)
    best: Knobs | None = None
    """The last plan's optimum, where the next search starts."""
    planned_at: int = 0
    explored_at: int = 0
    """The last step at which all splits were searched."""
    pace: Pace = field(default_factory=Pace)
    low_ess_steps: int = 0
    """For how many steps in a row ESS has been far below what was expected."""
    scripted_under: dict[str, str] = field(default_factory=dict)
    """For each knob that a script has set, the policy's section for that knob at the time, as JSON."""
    rate_target: float | None = None
    """The multiple of the job's learning rate that `learning_rate_scale` is ramping up to."""
    rate_mode: str = "job"
    """The `learning_rate.mode` that set the rate. The user may edit the policy during the run."""
    rate_cap: float | None = None
    """After a rollback, the highest multiple that the rest of the run may use."""
    rollbacks: int = 0
    warned_of_scoring: bool = False
    base_rate_scale: float = 1.0
    """The multiple of the job's rate that is trusted for `start_batch_groups`. It scales the policy's bounds."""
    episodes: int | None = None
    warned_of_environment: bool = False
    logic_state: str | None = None
    """The state of the policy's own logic, as JSON."""
    logic_failure: str | None = None
    """The last failure of that logic that was reported."""
    sizing: Sizing = field(default_factory=Sizing)
    rate_rose_at: int = 0
    """The last step after which the rate rose."""
    pinned_rate_scale: float | None = None
    """The policy's `learning_rate.value`, as a multiple of the job's rate."""
    max_rate_scale: float | None = None
    """The highest multiple that the job allows, whatever the policy says."""

    @property
    def aimed_rate_scale(self) -> float:
        """`rate_target`, or the present multiple if no target has been set."""
        return self.rate_target or self.learning_rate_scale

    @property
    def found_rate_scale(self) -> float:
        """The multiple of the job's rate that tuning or `auto` has found. A user may copy the result into the job."""
        return self.learning_rate_scale if self.rate_mode == "auto" else self.base_rate_scale

    def weighed(self, rule: str, change: Change, policy: Policy, observation: Observation) -> tuple[Change, "State"]:
        """Put a rule's change through the gate."""
        step_s = self.signals.step_s.mean_or(observation.interval_s)
        change, gate = self.gate.weigh(rule, change, policy, observation, step_s)
        return change, replace(self, gate=gate)

    def weighed_if_any(
        self, rule: str, change: Change | None, policy: Policy, observation: Observation
    ) -> tuple[Change | None, "State"]:
        if change is None:
            return None, replace(self, gate=self.gate.closed(rule))
        return self.weighed(rule, change, policy, observation)

    def rate_scale_for(self, batch_groups: int) -> float:
        """The multiple of the job's learning rate that suits this batch size, before any bounds."""
        noise = self.signals.learning.noise_groups() or batch_groups
        return self.base_rate_scale * ideal_rate_scale(noise, self.start_batch_groups, float(batch_groups))

    def rate_bounds(self, policy: Policy) -> tuple[float, float]:
        low, high = (self.base_rate_scale * end for end in policy.learning_rate.bounds)
        learned = policy.learned
        is_warm_start = policy.start.rate_scale and policy.learning_rate.mode == "job"
        if is_warm_start and learned and learned.highest_rate:  # no trial has checked more, even for a larger batch
            high = min(high, max(learned.highest_rate / learned.learning_rate, self.base_rate_scale))
        if 1 < low < high:  # a warm start's rate may come down to the job's as fewer groups have a gradient
            low = max(low * self.signals.health.gradient_left, 1.0)
        if self.pinned_rate_scale:
            low = high = self.pinned_rate_scale
        cap = min(self.rate_cap or math.inf, self.max_rate_scale or math.inf)
        return min(low, cap), min(high, cap)

    def highest_supported_scale(self, policy: Policy) -> float:
        """How far `job` mode may raise the rate for a larger batch. The job's own rate needs no evidence."""
        noise = self.signals.learning.noise()
        if self.signals.health.collapse:
            return self.aimed_rate_scale
        if noise and (policy.learning_rate.rise_on_bound or not noise.is_lower_bound):
            return math.inf
        return max(self.aimed_rate_scale, self.base_rate_scale, self.signals.best_rate.low)

    def limited_to(self, max_rate_scale: float | None) -> "State":
        """This state under a job's highest rate, which replaces any that it had."""
        most = max_rate_scale or math.inf
        scale = min(self.learning_rate_scale, most)
        target = self.rate_target and min(self.rate_target, most)
        return replace(self, max_rate_scale=max_rate_scale, learning_rate_scale=scale, rate_target=target)

    def pinned_by(self, policy: Policy, job_rate: float, at_once: bool = False) -> "State":
        """This state under the policy's own rate, if it has one. Unless `at_once`, the next decision applies it."""
        value = policy.learning_rate.value
        state = replace(self, pinned_rate_scale=value / job_rate if value else None)
        if not (value and at_once):
            return state
        scale = state.rate_bounds(policy)[1]
        return replace(state, learning_rate_scale=scale, rate_target=scale)

    def rolled_back(self, rollbacks: int, rate_cap: float | None) -> "State":
        """This state as a run goes on from it after a collapse. The arguments come from the collapsed run's state."""
        scale = min(self.learning_rate_scale, rate_cap or self.learning_rate_scale)
        return replace(self, rollbacks=rollbacks, rate_cap=rate_cap, learning_rate_scale=scale, rate_target=scale)

    def estimates(self, policy: Policy, observation: Observation) -> Estimates:
        """The signals' estimates, with the learning rates that the controller would really use at each batch size."""
        found = self.signals.estimates(policy, observation, self.start_batch_groups)
        low, high = self.rate_bounds(policy)
        is_auto = policy.learning_rate.mode == "auto"
        if not is_auto:
            high = clamp(self.highest_supported_scale(policy), low, high)
        learning = replace(found.learning, rate_scale_bounds=(low, high), start_rate_scale=self.base_rate_scale)
        has_gain = self.signals.gain_sum.steps > 0
        if has_gain:
            learning = replace(learning, headroom=self.signals.gain_curve.headroom(self.aimed_rate_scale))
        if has_gain or is_auto:
            batch = observation.knobs.batch_groups
            learning = replace(learning, start_batch_groups=batch, start_rate_scale=self.aimed_rate_scale)
        return replace(found, learning=learning, correction=self.pace.correction())


def initial_state(
    policy: Policy, job_batch_groups: int, start: Knobs, profile: Costs | None = None, warm: bool = False
) -> State:
    """The controller's state before the first step.

    `job_batch_groups` is the batch size that the learning rate was chosen for, which may differ from that of `start`. A
    `profile` gives the cost curves their shape until the run has measured them. With `warm`, the policy's own
    `start.rate_scale` and `learned.costs` replace these two, so it must have been `adapted` to the run.
    """
    learned = policy.learned if warm else None
    scale = policy.start.rate_scale if warm else None
    costs = learned.costs.costs() if learned and learned.costs else profile
    state = State(job_batch_groups, signals=Signals(costs=CostSignals.starting_from(costs)))
    if scale is not None:
        batch = learned.batch_groups if learned else policy.start.batch_groups or job_batch_groups
        state = replace(state, start_batch_groups=batch, base_rate_scale=scale, rate_mode=policy.learning_rate.mode)
    elif policy.learning_rate.mode == "auto":
        scale = max(policy.learning_rate.start_scale, policy.learning_rate.min_scale)
        return replace(state, learning_rate_scale=scale, rate_mode="auto")
    batch = min(start.batch_groups, state.start_batch_groups)  # nothing measured supports a rise yet
    scale = clamp(state.rate_scale_for(batch), *state.rate_bounds(policy))
    return replace(state, learning_rate_scale=scale)
