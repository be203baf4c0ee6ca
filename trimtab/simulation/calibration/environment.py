"""Fits a scenario's environment to the turns and waits that a run recorded."""

from typing import Any

import numpy as np

from trimtab.records.step_record import StepRecord

SLOW_FACTOR = 20.0
"""A call counts as slow if it took this many times as long as nine in ten did."""
SHORTEST_S = 1e-3


def fit_environment(steps: list[StepRecord]) -> dict[str, Any] | None:
    steps = [step for step in steps if step.turns_mean]
    if not steps:
        return None
    episodes = [sum(map(len, step.response_tokens)) for step in steps]
    means = np.array([(step.turns_mean, step.observation_tokens_mean, step.environment_wait_s) for step in steps])
    turns, observed, waited_s = (float(np.average(column, weights=episodes)) for column in means.T)
    calls_s = np.array([seconds for step in steps for seconds in step.call_waits_s])
    values = {
        "turns": turns,
        "observation_tokens": observed / (turns - 1) if turns > 1 else 0.0,
        "reset_s": max(0.0, waited_s - calls_s.sum() / sum(episodes)),
        **(fit_waits(calls_s) if calls_s.size else {"wait_s": 0.0}),
    }
    max_turns = max((step.turns_max for step in steps if step.turns_max), default=None)
    limits = {"max_turns": max_turns, "max_episodes": steps[-1].max_episodes}
    return {key: float(f"{value:.4g}") for key, value in values.items()} | limits


def fit_waits(calls_s: np.ndarray) -> dict[str, float]:
    """A lognormal with the mean and the variance of the ordinary calls, and the slow calls apart."""
    is_slow = calls_s > SLOW_FACTOR * max(float(np.quantile(calls_s, 0.9)), SHORTEST_S)
    ordinary = np.maximum(calls_s[~is_slow], SHORTEST_S / 2)
    slow = calls_s[is_slow]
    sigma = min(3.0, float(np.log1p(ordinary.var() / ordinary.mean() ** 2)) ** 0.5)
    rare = {"slow_share": float(is_slow.mean()), "slow_wait_s": float(slow.mean())} if slow.size else {}
    return {"wait_s": float(ordinary.mean()), "wait_sigma": sigma} | rare
