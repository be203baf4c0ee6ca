"""What the controller remembers from one step to the next."""

from dataclasses import dataclass, field, replace

from controller.guards import NEVER, History
from controller.knobs import Knobs
from controller.model.costs import Costs
from controller.model.goodput import ideal_rate_scale
from controller.policy import Policy
from controller.review import Review
from controller.signals.costs import CostSignals
from controller.signals.estimates import Signals


@dataclass(frozen=True)
class State:
    start_batch_groups: int
    """The batch size that the job's learning rate was chosen for."""
    learning_rate_scale: float = 1.0
    min_lend_groups: float = 0.0
    """With dedicated samplers, trainer slots are lent only when more groups than this are waiting for seats."""
    signals: Signals = field(default_factory=Signals)
    history: History = field(default_factory=History)
    review: Review = field(default_factory=Review)
    best: Knobs | None = None
    """The last plan's optimum, where the next search starts."""
    planned_at: int = NEVER
    explored_at: int = NEVER
    collapsed_at: int = NEVER
    collapsed_lag: int = 0
    """The staleness at which ESS last collapsed. The limit stays below it for `guards.undo_rest_steps`."""
    scripted_under: dict[str, str] = field(default_factory=dict)
    """For each knob that a script has set, the policy's section for that knob at the time, as JSON."""

    def with_batch(self, policy: Policy, batch_groups: int, tolerance: float = 0.0) -> "State":
        """Rescale the learning rate for this batch size, unless its relative change would be less than `tolerance`."""
        noise = self.signals.learning.noise_groups(batch_groups) or batch_groups
        low, high = policy.learning_rate.bounds
        scale = ideal_rate_scale(noise, self.start_batch_groups, float(batch_groups))
        scale = min(max(scale, low), high)
        close_enough = abs(scale / self.learning_rate_scale - 1) < tolerance
        return self if close_enough else replace(self, learning_rate_scale=scale)


def initial_state(policy: Policy, job_batch_groups: int, start: Knobs, profile: Costs | None = None) -> State:
    """The controller's state before the first step.

    `job_batch_groups` is the batch size that the learning rate was chosen for, which may differ from that of `start`. A
    `profile` gives the cost curves their shape until the run has measured them.
    """
    state = State(job_batch_groups, signals=Signals(costs=CostSignals.starting_from(profile)))
    return state.with_batch(policy, start.batch_groups)
