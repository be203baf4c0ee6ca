"""Draws the turns and the waits of simulated episodes."""

from functools import lru_cache

import numpy as np

from controller.model.workload import Episodes
from trimtab.simulation.scenario import SimulatedEnvironment

SAMPLED_CALLS = 2**18


def draw_calls(environment: SimulatedEnvironment, episodes: int, rng: np.random.Generator) -> list[list[float]]:
    """Return the times of each episode's calls. It has one call fewer than turns, and their number is binomial."""
    most = environment.max_turns - 1
    counts = rng.binomial(most, (environment.turns - 1) / max(most, 1), episodes)
    calls_s = draw_waits(environment, counts.sum(), rng)
    return [calls_s[end - count : end] for count, end in zip(counts.tolist(), counts.cumsum().tolist(), strict=True)]


def draw_waits(environment: SimulatedEnvironment, calls: int, rng: np.random.Generator) -> list[float]:
    sigma = environment.wait_sigma
    ordinary_s = environment.wait_s * rng.lognormal(-(sigma**2) / 2, sigma, calls)
    is_slow = rng.random(calls) < environment.slow_share
    return np.where(is_slow, environment.slow_wait_s, ordinary_s).tolist()


@lru_cache(maxsize=16)
def typical_episodes(environment: SimulatedEnvironment, group_size: int) -> Episodes:
    """What the performance model needs to know of an environment. A fixed seed keeps predictions repeatable."""
    groups = max(16, round(SAMPLED_CALLS / group_size / environment.turns))
    episodes = draw_calls(environment, groups * group_size, np.random.default_rng(0))
    waits_s = environment.reset_s + np.array(list(map(sum, episodes))).reshape(groups, group_size)
    return Episodes(
        turns=environment.turns,
        observation_tokens=(environment.turns - 1) * environment.observation_tokens,
        wait_s=float(waits_s.mean()),
        median_call_s=float(np.median([seconds for calls_s in episodes for seconds in calls_s] or [0.0])),
        longest_waits_s=np.sort(waits_s.max(axis=1)),
        most=environment.max_episodes,
    )
