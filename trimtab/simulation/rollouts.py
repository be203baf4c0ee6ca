"""Simulated groups and rollouts, and the random draws of their lengths."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from trimtab.simulation.scenario import Phase

BLOCK_GROUPS = 16


@dataclass(slots=True, eq=False)
class Group:
    id: int
    prompt: int
    lengths: list[int]
    skipped: bool
    difficulty: float
    left: int = 0
    oldest_version: int = 10**9
    prefilled_on: object = None
    moved_for_free: bool = False
    """Whether the informed baseline moved this group. Its role moves cost no prefill."""
    episode: Any = None
    """An engine takes each turn of an episode for a group of one, whose `prompt` is the part that may be cached."""


Rollout = tuple[Group, int, int]
"""A rollout's group, its final length including the prompt, and the number of tokens still to generate."""


class Prompts:
    """Draws groups. The n-th group gets the same draws under any policy, so comparisons on one seed are paired."""

    def __init__(self, seed: int, group_size: int, max_tokens: int) -> None:
        self._rng = np.random.default_rng([seed, 0])
        self._group_size = group_size
        self._max_tokens = max_tokens
        self._block: deque[tuple[list[int], bool, float]] = deque()
        self.again: deque[float] = deque()
        """The difficulties of restarted prompts, kept so that a prompt with long responses gets long ones again."""

    def take(self, group_id: int, phase: Phase) -> Group:
        if self.again:
            (drawn,) = self._draw(np.array([self.again.popleft()]), phase)
        else:
            if not self._block:
                self._block += self._draw(self._rng.standard_normal(BLOCK_GROUPS), phase)
            drawn = self._block.popleft()
        return Group(group_id, round(phase.prompt_tokens), *drawn, left=self._group_size)

    def _draw(self, difficulties: np.ndarray, phase: Phase) -> list[tuple[list[int], bool, float]]:
        """Draws each group's lengths, and whether its rewards are all equal. Its difficulty comes back with them."""
        count = len(difficulties)
        sigma = phase.length_sigma
        within = phase.within_group_sigma
        between = math.sqrt(max(0.0, sigma**2 - within**2))
        spread = between * difficulties[:, None] + within * self._rng.standard_normal((count, self._group_size))
        lengths = np.clip(np.rint(phase.response_tokens * np.exp(spread - sigma**2 / 2)), 1, self._max_tokens)
        skipped = self._rng.random(count) < phase.zero_advantage_share
        return list(zip(lengths.astype(int).tolist(), skipped.tolist(), difficulties.tolist(), strict=True))
