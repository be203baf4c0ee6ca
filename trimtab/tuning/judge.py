"""Scores policies on shared seeds, and says whether one is reliably better than another."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from statistics import fmean, stdev
from typing import NamedTuple

from controller.policy import Policy
from trimtab.tuning.sources import Source

STUDENT_T = {3: 4.303, 8: 2.365}
"""Student's t for a mean over this many seeds. Chance alone exceeds it one time in forty."""
SMALLEST_GAIN = 1.002


class Verdict(NamedTuple):
    gain: float
    lowest_gain: float
    seeds: int

    @property
    def reliable(self) -> bool:
        return self.lowest_gain > 1 and self.gain >= SMALLEST_GAIN


class Judge:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.simulated = all(source.simulated for source in sources)
        self._sources = sources
        self._speeds: dict[tuple[str, int, int], Future[float]] = {}

    def score(self, policy: Policy, seeds: Sequence[int], may_prune: bool = False) -> float:
        """The policy's speed relative to the default policy, as a geometric mean over the sources and the seeds."""
        return math.exp(fmean(self._log_gains(policy, Policy(), seeds, may_prune, lambda: None)))

    def best(self, policies: Sequence[Policy], seeds: Sequence[int], tick: Callable[[], None]) -> Policy:
        """The fastest of the policies on these seeds. New seeds remove the luck that put a trial at the top."""
        return max(policies, key=lambda policy: fmean(self._log_gains(policy, policies[0], seeds, False, tick)))

    def verdict(self, policy: Policy, base: Policy, seeds: Sequence[int], tick: Callable[[], None]) -> Verdict:
        gains = self._log_gains(policy, base, seeds, False, tick)
        margin = STUDENT_T[len(gains)] * stdev(gains) / math.sqrt(len(gains))
        return Verdict(math.exp(fmean(gains)), math.exp(fmean(gains) - margin), len(gains))

    def _log_gains(
        self, policy: Policy, other: Policy, seeds: Sequence[int], may_prune: bool, tick: Callable[[], None]
    ) -> list[float]:
        """For each seed, the log of `policy`'s speed over `other`'s, averaged over the sources."""
        pairs = [
            [
                (self._speed(other, index, seed, False), self._speed(policy, index, seed, may_prune))
                for index in range(len(self._sources))
            ]
            for seed in seeds
        ]
        gains = []
        for of_seed in pairs:
            gains.append(fmean(math.log(ours.result() / theirs.result()) for theirs, ours in of_seed))
            tick()
        return gains

    def _speed(self, policy: Policy, index: int, seed: int, may_prune: bool) -> Future[float]:
        key = policy.model_dump_json(exclude={"tune"}), index, seed
        if key not in self._speeds:
            self._speeds[key] = self._sources[index].speed(policy, seed, may_prune)
        return self._speeds[key]
