"""Sets the limit on episodes in flight, in a job with an environment. `signals/episodes.py` measures them.

An episode is admitted only when an engine has a free seat, so this knob can't overload the engines. It is the number of
environments that may be open at once. It rises while it keeps the trainer waiting, and falls when it is far from used.
The planner assumes that it will follow in this way, up to its highest value.
"""

import math
from dataclasses import replace

from controller.decision import EpisodeChange
from controller.knobs import Knobs, Limits, clamp
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State

NOTABLE_SHARE = 0.02
"""Free seats count as held back, and the trainer as waiting, from this share of a step on."""
HEADROOM = 1.5
"""A lowered value leaves this multiple of the recent peak."""


def starting_episodes(policy: Policy, given: int | None, knobs: Knobs, limits: Limits) -> int | None:
    """By default, enough for three batches, or for two episodes to each seat if that is more."""
    if limits.max_episodes is None:
        return None
    low, high = policy.episode_bounds(limits)
    usual = max(3 * knobs.batch_groups * limits.group_size, 2 * knobs.concurrency * limits.slots)
    return clamp(given or usual, low, high)


def set_episodes(
    policy: Policy, observation: Observation, after: Knobs, state: State
) -> tuple[EpisodeChange | None, State]:
    """Return the wanted change, if any. The state has the limit to use, which advice leaves as it is."""
    now = observation.episodes
    if now is None:
        return None, state
    low, high = policy.episode_bounds(observation.limits, now)
    change = _wanted(policy, observation, after, state, now)
    if change is None:
        change = EpisodeChange(now, now, "policy", "the policy's pinned value or bounds require it")
    change = change._replace(after=clamp(change.after, low, high))
    applied = clamp(now, low, high) if policy.episodes.mode == "advise" else change.after
    set_at = observation.step if applied != now else state.episodes_set_at
    state = replace(state, episodes=applied, episodes_set_at=set_at)
    if change.after == now:
        return None, state
    return change, state


def _wanted(policy: Policy, observation: Observation, after: Knobs, state: State, now: int) -> EpisodeChange | None:
    if policy.episodes.mode == "pinned":
        return None
    signals = state.signals.episodes
    interval_s = max(observation.interval_s, 1e-9)
    held_share = observation.episode_limit_s / interval_s
    waiting_share = 1 - (observation.trainer.train_s + observation.trainer.publish_s) / interval_s
    if min(held_share, waiting_share) > NOTABLE_SHARE:
        factor = min(2 + 2 * held_share, policy.guards.max_change_factor)
        why = f"an episode waits {signals.wait_s.mean:.2g} s for its environment, and free seats stood empty"
        return EpisodeChange(now, math.ceil(now * factor), "more_episodes", why)

    growth = after.batch_groups / observation.knobs.batch_groups
    if growth > 1 and signals.peak * growth > now:
        why = "a larger batch needs more episodes in flight"
        return EpisodeChange(now, math.ceil(signals.peak * growth), "more_episodes", why)

    cooled_down = observation.step - max(state.episodes_set_at, 0) > policy.guards.reverse_after_steps
    if cooled_down and growth <= 1 and HEADROOM**2 * signals.peak < now:
        why = f"at most {signals.peak} episodes were in flight"
        return EpisodeChange(now, math.ceil(HEADROOM * signals.peak), "fewer_episodes", why)
    return None
