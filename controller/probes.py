"""Changes that are made only to learn something, when the planner has nothing to gain."""

import math

from controller.decision import Proposal
from controller.model.search import Space
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State


def probe_concurrency(policy: Policy, observation: Observation, state: State) -> Proposal | None:
    """Propose another concurrency if latency was measured at only one batch size, which leaves its slope a guess."""
    share, now = policy.planner.probe_share, observation.knobs.concurrency
    spread = math.sqrt(state.signals.costs.log_sequences.variance)
    rested = _rested(policy, observation, state)
    if policy.mode("concurrency") != "auto" or not rested or spread >= share / 4:
        return None
    low, high = policy.bounds("concurrency", observation.limits)
    tries = (math.ceil(now * (1 + share)), math.floor(now * (1 - share)))
    if (concurrency := next((value for value in tries if low <= value <= high), None)) is None:
        return None
    return Proposal(
        observation.knobs._replace(concurrency=concurrency), "probe", "latency is known at only one concurrency"
    )


def probe_batch(policy: Policy, observation: Observation, space: Space, state: State) -> Proposal | None:
    """Propose another batch size if a step was timed at only one, which leaves its fixed cost a guess."""
    now, unit, share = (
        observation.knobs.batch_groups,
        observation.limits.batch_multiple,
        2.5 * policy.planner.probe_share,
    )
    rested = _rested(policy, observation, state)
    timed = state.signals.outline
    if not (rested and share) or timed.fixed_s.samples or math.sqrt(timed.log_batch.variance) >= share / 8:
        return None
    low, high = space["batch_groups"]
    stride = unit * math.ceil(now * share / unit)
    tries = (now + stride, now - stride)[:: 1 if (state.signals.learning.noise_groups() or 0) > now else -1]
    if (batch := next((value for value in tries if low <= value <= high), None)) is None:
        return None
    return Proposal(
        observation.knobs._replace(batch_groups=batch), "probe", "a step's time is known at only one batch size"
    )


def _rested(policy: Policy, observation: Observation, state: State) -> bool:
    return observation.step - max(state.history.changed_at, 0) >= policy.planner.probe_after_steps
