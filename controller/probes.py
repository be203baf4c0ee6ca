"""Changes that are made only to learn something, when the planner has nothing to gain."""

import math

from controller.decision import Proposal
from controller.model.search import Space
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State


def probe(policy: Policy, observation: Observation, space: Space, state: State) -> Proposal | None:
    steps_unchanged = observation.step - max(state.history.changed_at, 0)
    if steps_unchanged < policy.planner.probe_after_steps:
        return None
    if observation.outline:
        return _probe_batch(policy, observation, space, state)
    return _probe_concurrency(policy, observation, state)


def _probe_concurrency(policy: Policy, observation: Observation, state: State) -> Proposal | None:
    """Propose another concurrency if latency was measured at only one batch size, which leaves its slope a guess."""
    share = policy.planner.probe_share
    spread = math.sqrt(state.signals.costs.log_sequences.variance)
    if policy.mode("concurrency") != "auto" or spread >= share / 4:
        return None
    now = observation.knobs
    low, high = policy.bounds("concurrency", observation.limits)
    higher = math.ceil(now.concurrency * (1 + share))
    lower = math.floor(now.concurrency * (1 - share))
    for concurrency in (higher, lower):
        if low <= concurrency <= high:
            return Proposal(now._replace(concurrency=concurrency), "probe", "latency is known at only one concurrency")
    return None


def _probe_batch(policy: Policy, observation: Observation, space: Space, state: State) -> Proposal | None:
    """Propose another batch size if a step was timed at only one, which leaves its fixed cost a guess."""
    share = 2.5 * policy.planner.probe_share
    timings = state.signals.outline
    spread = math.sqrt(timings.log_batch.variance)
    if not share or timings.fixed_s.samples or spread >= share / 8:
        return None
    now = observation.knobs
    low, high = space["batch_groups"]
    unit = observation.limits.batch_multiple
    stride = unit * math.ceil(now.batch_groups * share / unit)
    larger = now.batch_groups + stride
    smaller = now.batch_groups - stride
    noise_groups = state.signals.learning.noise_groups() or 0
    candidates = (larger, smaller) if noise_groups > now.batch_groups else (smaller, larger)
    for batch in candidates:
        if low <= batch <= high:
            return Proposal(now._replace(batch_groups=batch), "probe", "a step's time is known at only one batch size")
    return None
