"""Scores policies on shared seeds, and says whether one is reliably better than another."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import product
from statistics import fmean, stdev
from typing import NamedTuple

from optuna import TrialPruned

from controller.policy import Policy
from trimtab.tuning.sources import Report, Source, TrialScore, behaviour_of

STUDENT_T = {3: 4.303, 4: 3.182, 8: 2.365}
"""Student's t for a mean over this many seeds. Chance alone exceeds it one time in forty."""
SMALLEST_GAIN = 1.002
AFTER_A_SEED = 100
"""The stages that a trial reports within its first run are numbered below this, and those after each seed from it."""

Tick = Callable[[], None]


class HeldOutGain(NamedTuple):
    gain: float
    lowest_gain: float
    seeds: int

    @property
    def reliable(self) -> bool:
        return self.lowest_gain > 1 and self.gain >= SMALLEST_GAIN


class Scorer:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.simulated = all(source.simulated for source in sources)
        self.learns = any(source.learns for source in sources)
        self.score_name = " and ".join(dict.fromkeys(source.score_name for source in sources))
        self._sources = sources
        self._outcomes: dict[tuple[str, int, int, float], Future[TrialScore]] = {}

    def score(self, policy: Policy, seeds: Sequence[int], report: Report, prunable: bool) -> float:
        """The policy's gain over the default policy, as a geometric mean over the sources and the seeds."""
        self._start([Policy()] if prunable else [Policy(), policy], seeds)
        gains: list[float] = []
        for seed in seeds:
            self._outcome(Policy(), 0, seed)
            self._outcome(policy, 0, seed, report=None if gains else report)
            gains.append(self._log_gain(policy, Policy(), seed))
            if len(gains) < len(seeds) and report(AFTER_A_SEED + len(gains), math.exp(fmean(gains))):
                raise TrialPruned
        return math.exp(fmean(gains))

    def best(self, policies: Sequence[Policy], seeds: Sequence[int], length: float, tick: Tick) -> Policy | None:
        """The best of the policies that don't collapse on these seeds, which remove the luck of the trials' seeds."""
        self._start(policies, seeds, length)
        scores = []
        for policy in policies:
            gains = []
            sound = True
            for seed in seeds:
                gains.append(self._log_gain(policy, policies[0], seed, length))
                sound = sound and not self._collapsed(policy, seed, length)
                tick()
            if sound:
                scores.append((fmean(gains), policy))
        return max(scores, key=lambda pair: pair[0])[1] if scores else None

    def held_out_gain(self, policy: Policy, base: Policy, seeds: Sequence[int], tick: Tick) -> HeldOutGain:
        self._start([base, policy], seeds)
        gains = []
        for seed in seeds:
            gains.append(self._log_gain(policy, base, seed))
            tick()
        margin = STUDENT_T[len(gains)] * stdev(gains) / math.sqrt(len(gains))
        return HeldOutGain(math.exp(fmean(gains)), math.exp(fmean(gains) - margin), len(gains))

    def _start(self, policies: Sequence[Policy], seeds: Sequence[int], length: float = 1) -> None:
        """Starts all the simulations among these runs, so that they fill the cores."""
        for seed, policy, (index, source) in product(seeds, policies, enumerate(self._sources)):
            if source.simulated:
                self._outcome(policy, index, seed, length)

    def _log_gain(self, policy: Policy, other: Policy, seed: int, length: float = 1) -> float:
        self._start([other, policy], [seed], length)
        gains = []
        for index, source in enumerate(self._sources):
            self._outcome(policy if seed % 2 else other, index, seed, length)  # the first may get workers that are cold
            theirs = self._outcome(other, index, seed, length).result().value
            ours = self._outcome(policy, index, seed, length).result().value
            gains.append(math.log(source.gain(ours, theirs)))
        return fmean(gains)

    def _collapsed(self, policy: Policy, seed: int, length: float) -> bool:
        return any(self._outcome(policy, i, seed, length).result().collapsed for i in range(len(self._sources)))

    def _outcome(
        self, policy: Policy, index: int, seed: int, length: float = 1, report: Report | None = None
    ) -> Future[TrialScore]:
        key = behaviour_of(policy), index, seed, length
        if key not in self._outcomes:
            self._outcomes[key] = self._sources[index].measure(policy, seed, length, report)
        return self._outcomes[key]
