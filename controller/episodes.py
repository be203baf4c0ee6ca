"""Sets the limit on episodes in flight, in a job with an environment. `signals/episodes.py` measures them.

An episode is admitted only when an engine has a free seat, so this knob can't overload the engines. It is the number of
environments that may be open at once, and it rises while it keeps the trainer waiting. A limit that is not reached
costs nothing, so it never falls. The planner assumes that it will follow in this way, up to its highest value.
"""

import math
from dataclasses import replace

from controller.decision import Change
from controller.knobs import Knobs, Limits, clamp
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State


def starting_episodes(policy: Policy, given: int | None, knobs: Knobs, limits: Limits) -> int | None:
    """By default, enough for every group that may be outstanding, or for two episodes to each seat if that is more."""
    if limits.max_episodes is None:
        return None
    low, high = policy.episode_bounds(limits)
    usual = max(_outstanding_episodes(knobs, limits), 2 * knobs.concurrency * limits.slots)
    return clamp(given or usual, low, high)


def set_episodes(policy: Policy, observation: Observation, after: Knobs, state: State) -> tuple[Change | None, State]:
    """Return the change that is made or advised, if any. The state has the limit to use."""
    now = observation.episodes
    if now is None:
        return None, state
    low, high = policy.episode_bounds(observation.limits, now)
    allowed = clamp(now, low, high)
    state = replace(state, episodes=allowed)
    if allowed != now:
        message = "the policy's pinned value or bounds require it"
        return Change(observation.knobs, "policy", message, episodes=allowed), state

    outstanding = _outstanding_episodes(after, observation.limits)
    growth = outstanding / _outstanding_episodes(observation.knobs, observation.limits)
    following = min(math.ceil(now * growth), outstanding, high)
    if policy.episodes.mode == "auto" and following > now:  # it is part of a change that has passed the gate
        follows = Change(after, "more_episodes", "more groups in flight need more episodes", episodes=following)
        return follows, replace(state, episodes=following)

    change, state = state.weighed_if_any("episodes", _more_episodes(observation, now, high), policy, observation)
    if change is None or change.is_blocked:
        return None, state
    if policy.episodes.mode == "advise":
        return replace(change, guard="advise"), state
    return change, replace(state, episodes=change.episodes, gate=state.gate.closed("episodes"))


def _outstanding_episodes(knobs: Knobs, limits: Limits) -> int:
    return (knobs.max_staleness + 1) * knobs.batch_groups * limits.group_size


def _more_episodes(observation: Observation, now: int, most: int) -> Change | None:
    """The time that is lost is that in which the limit kept seats empty, as far as the trainer also waited."""
    step_s = observation.interval_s
    waiting_s = step_s - observation.trainer.train_s - observation.trainer.publish_s
    lost_s = min(observation.episode_limit_s, waiting_s)
    if now >= most or not 0 < lost_s < step_s:
        return None
    wanted = min(math.ceil(2 * now * (1 + observation.episode_limit_s / step_s)), most)
    message = (
        f"a step takes {step_s:.3g} s with {now} episodes, which leave seats empty, "
        f"and could take {step_s - lost_s:.3g} s with {wanted}"
    )
    figures = {"predicted": {"before": {"step_s": step_s}, "after": {"step_s": step_s - lost_s}}}
    sure_gain = lost_s / (step_s - lost_s)
    return Change(observation.knobs, "more_episodes", message, sure_gain=sure_gain, episodes=wanted, figures=figures)
