"""Sets how many episodes may be in flight, in a job that has an environment.

An episode is admitted only when an engine has a free seat, so this knob can't overload the engines. It is the number of
environments that may be open at once. It rises while it keeps the trainer waiting, and falls when it is far from used.
The planner assumes that it will follow in this way, up to its highest value.
"""

import math
from dataclasses import replace

from controller.decision import EpisodeChange
from controller.knobs import Knobs, Limits
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State

NOTABLE_SHARE = 0.02
"""Free seats count as held back, and the trainer as waiting, from this share of a step on."""
SPARE = 1.5
"""A lowered value leaves this multiple of the recent peak."""


def starting_episodes(policy: Policy, given: int | None, knobs: Knobs, limits: Limits) -> int | None:
    """By default, enough for three batches, or for two episodes to each seat if that is more."""
    if limits.max_episodes is None:
        return None
    low, high = policy.episode_bounds(limits)
    usual = max(3 * knobs.batch_groups * limits.group_size, 2 * knobs.concurrency * limits.slots)
    return min(max(given or usual, low), high)


def set_episodes(
    policy: Policy, observation: Observation, after: Knobs, state: State
) -> tuple[EpisodeChange | None, State]:
    if (now := observation.episodes) is None:
        return None, state
    low, high = policy.episode_bounds(observation.limits, now)
    wanted, reason, why = now, "policy", "the policy's pinned value or bounds require it"
    if policy.episodes.mode != "pinned" and (found := _wanted(policy, observation, after, state, now)):
        wanted, reason, why = found
    wanted = min(max(wanted, low), high)
    applied = min(max(now, low), high) if policy.episodes.mode == "advise" else wanted
    state = replace(
        state, episodes=applied, episodes_set_at=observation.step if applied != now else state.episodes_set_at
    )
    return EpisodeChange(now, wanted, reason, why) if wanted != now else None, state


def _wanted(
    policy: Policy, observation: Observation, after: Knobs, state: State, now: int
) -> tuple[int, str, str] | None:
    interval_s, signals = max(observation.interval_s, 1e-9), state.signals.episodes
    held = observation.episode_limit_s / interval_s
    waited = 1 - (observation.trainer.train_s + observation.trainer.publish_s) / interval_s
    if min(held, waited) > NOTABLE_SHARE:
        factor = min(2 + 2 * held, policy.guards.max_change_factor)
        why = f"an episode waits {signals.wait_s.mean:.2g} s for its environment, and free seats stood empty"
        return math.ceil(now * factor), "more_episodes", why
    if (growth := after.batch_groups / observation.knobs.batch_groups) > 1 and signals.peak * growth > now:
        return math.ceil(signals.peak * growth), "more_episodes", "a larger batch needs more episodes in flight"
    rested = observation.step - max(state.episodes_set_at, 0) > policy.guards.reverse_after_steps
    if rested and growth <= 1 and SPARE**2 * signals.peak < now:
        return math.ceil(SPARE * signals.peak), "fewer_episodes", f"at most {signals.peak} episodes were in flight"
    return None
