"""Follows a noisy score, such as the training reward or the held-out one: its noise, its best, and its falls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from controller.knobs import clamp
from controller.signals.average import Average
from controller.watchdog.thresholds import (
    DIP,
    LIKELY_ERRORS,
    NOTABLE_SPREAD,
    RECENT_STEPS,
    SURE_ERRORS,
    WINDOW_STEPS,
)


class Level(NamedTuple):
    """A mean score, and the number of groups behind it."""

    mean: float = 0.0
    groups: float = 0.0

    def plus(self, other: "Level") -> "Level":
        groups = self.groups + other.groups
        return Level(self.mean + (other.mean - self.mean) * (other.groups / groups), groups)

    def lower_bound(self, spread: float) -> float:
        return self.mean - LIKELY_ERRORS * spread / math.sqrt(self.groups) if self.groups else self.mean


def pooled(levels: Sequence[Level]) -> Level:
    total = Level()
    for level in levels:
        total = total.plus(level)
    return total


def stretches(readings: Sequence[Level]) -> list[Level]:
    """Pool the last reading, the last two, and so on. The highest of several counts only as high as the next.

    One easy batch, or one huge reward, would otherwise set a best that the run can never hold.
    """
    highest = readings[-1]
    others = Level()
    next_highest = -math.inf
    found = [highest]
    for reading in reversed(readings[:-1]):
        lower, highest = sorted((reading, highest))
        others = others.plus(lower)
        next_highest = max(next_highest, lower.mean)
        found.append(others.plus(Level(next_highest, highest.groups)))
    return found


class Rise(NamedTuple):
    """A change in a score, and its standard error."""

    size: float
    error: float

    def plus(self, other: "Rise") -> "Rise":
        return Rise(self.size + other.size, math.hypot(self.error, other.error))


@dataclass(frozen=True)
class Score:
    samples: int = 0
    step: int = 0
    """The step of the newest reading."""
    recent: tuple[Level, ...] = ()
    blocks: tuple[Level, ...] = ()
    """All the readings, pooled `block_size` at a time. The size doubles as the run grows."""
    block_size: int = 1
    variance: Average = field(default_factory=Average)
    """The variance of one group's score, by how the readings differ."""
    group_variance: Average = field(default_factory=Average)
    """The same, by how the groups within a reading differ. It shows a rare reward's noise much sooner."""
    first: Level = field(default_factory=Level)
    peak: Level = field(default_factory=Level)
    """The stretch of readings whose mean has the highest lower bound."""
    peak_at: int = 0
    """The number of readings when it was reached."""
    restarted_at: int = 0
    """So many readings came before those that may set a new peak."""
    dip_evidence: float = 0.0
    fall_evidence: float = 0.0
    """By how many standard errors the latest readings add up to less than a dip's level, and a fall's (a CUSUM)."""
    has_dipped: bool = False
    """Set once the evidence of a dip is sure, and until all of it has drained."""

    def add(
        self, reading: Level, step: int, error: float | None = None, notable: float = 0.0, trusts_first: bool = True
    ) -> "Score":
        """`error` is the reading's standard error, if that is known. No fall of less than `notable` counts.

        With `trusts_first`, one high first reading is a level to fall from, as the first update may ruin a model.
        """
        score = replace(
            self._with_block(reading),
            samples=self.samples + 1,
            step=step,
            recent=(*self.recent, reading)[-WINDOW_STEPS:],
            variance=self.variance.add(self._variance_shown(reading, error), self.variance.samples, WINDOW_STEPS),
        )
        if score.samples <= RECENT_STEPS:
            has_fallen_at_once = trusts_first and score.recent[0] == max(score.recent)
            first = score.now if has_fallen_at_once else stretches(score.recent)[-1]
            return replace(score, first=first, peak=first)
        comparable = score.recent[self.restarted_at - score.samples :]
        held = stretches(comparable)[RECENT_STEPS - 1 :]
        peak = score._highest(self.peak, self.first, *held)
        peak_at = self.peak_at if peak == self.peak else score.samples
        return replace(score, peak=peak, peak_at=peak_at)._with_evidence(reading, notable)

    def with_groups(self, scores: Sequence[float]) -> "Score":
        """Take the score of each group of a reading, before the reading itself."""
        variance = float(np.var(scores, ddof=1))
        return replace(self, group_variance=self.group_variance.add(variance, self.samples, WINDOW_STEPS))

    def restarted(self) -> "Score":
        """Take the present level as both the start and the best. Only the noise and the trend outlast that."""
        score = Score(self.samples, self.step, self.recent, variance=self.variance, group_variance=self.group_variance)
        return replace(score, first=self.now, peak=self.now, restarted_at=self.samples)

    def out_of_order(self, readings: int) -> "Score":
        """Take it that the latest readings had their best groups first. They set no peak, and count only as a whole."""
        if readings <= RECENT_STEPS:  # no shorter stretch counts by itself anyway
            return self
        score = replace(self, restarted_at=self.samples)
        if self.samples <= readings:
            score = replace(score, first=pooled(self.recent), peak=pooled(self.recent))
        elif self.peak_at > self.samples - readings:
            before = self.recent[:-readings]
            held = stretches(before)[RECENT_STEPS - 1 :] if before else ()
            score = replace(score, peak=self._highest(self.first, *held))
        else:
            return score
        return replace(score, peak_at=0, dip_evidence=0.0, fall_evidence=0.0, has_dipped=False)

    @property
    def now(self) -> Level:
        return pooled(self.recent[-RECENT_STEPS:])

    @property
    def mean(self) -> float:
        return self.now.mean

    @property
    def best(self) -> float:
        """The highest level that the score has surely held. The peak itself is the luckiest of many stretches."""
        return self.peak.lower_bound(self.spread)

    @property
    def spread(self) -> float:
        """The standard deviation of one group's score. It errs on the high side while it rests on few readings."""
        by_readings = self.variance.mean * (1 + RECENT_STEPS / max(self.variance.samples, 1))
        return math.sqrt(max(by_readings, self.group_variance.mean))

    @property
    def notable(self) -> float:
        """The least change that matters."""
        return NOTABLE_SPREAD * self.spread

    @property
    def dip_depth(self) -> float:
        return max(DIP * (self.best - self.first.mean), self.notable)

    @property
    def has_gained(self) -> bool:
        return self.best > self.first.mean + self.error(self.first) + self.notable

    @property
    def has_fallen(self) -> bool:
        """Whether it has been twice as low as a dip, and for longer."""
        return self.fall_evidence > SURE_ERRORS + LIKELY_ERRORS

    @property
    def is_near_its_best(self) -> bool:
        return not self.dip_evidence and self.mean + self.error(self.now) >= self.best - self.dip_depth / 2

    def error(self, level: Level) -> float:
        return self.spread / math.sqrt(level.groups) if level.groups else 0.0

    def late_rise(self, fewest: int = 1) -> Rise | None:
        """How far the last third of the readings lies above the third before it, if each has `fewest` readings."""
        third = len(self.blocks) // 3
        if third * self.block_size < fewest:
            return None
        before = pooled(self.blocks[-2 * third : -third])
        after = pooled(self.blocks[-third:])
        return Rise(after.mean - before.mean, math.hypot(self.error(before), self.error(after)))

    def trend(self) -> Rise | None:
        """The change a reading, over the recent ones."""
        count = len(self.recent)
        if count < 2 * RECENT_STEPS:
            return None
        steps = np.arange(count) - (count - 1) / 2
        means = np.array([level.mean for level in self.recent])
        slope = float(steps @ means / (steps @ steps))
        residual_variance = np.var(means - slope * steps, ddof=2)
        return Rise(slope, math.sqrt(float(residual_variance / (steps @ steps))))

    def _highest(self, *levels: Level) -> Level:
        spread = self.spread
        return max(levels, key=lambda level: level.lower_bound(spread))

    def _variance_shown(self, reading: Level, error: float | None) -> float | None:
        """Noise goes back and forth, so it is measured where the score turns. A trend or a cliff then adds nothing."""
        if error:
            return error**2 * reading.groups
        if self.recent and not self.variance.mean and reading.mean < self.recent[-1].mean:
            return (self.recent[-1].mean - reading.mean) ** 2 / 2 * reading.groups  # nothing shows that it isn't noise
        if len(self.recent) < 2:
            return None
        before, middle = self.recent[-2:]
        if before.mean == middle.mean == reading.mean:  # a rare reward would come to seem exact while it is absent
            return None
        return max(0.0, (middle.mean - before.mean) * (middle.mean - reading.mean)) * middle.groups

    def _with_block(self, reading: Level) -> "Score":
        blocks = self.blocks
        if self.samples % self.block_size:
            return replace(self, blocks=(*blocks[:-1], blocks[-1].plus(reading)))
        if len(blocks) < WINDOW_STEPS:
            return replace(self, blocks=(*blocks, reading))
        pairs = map(Level.plus, blocks[::2], blocks[1::2])
        return replace(self, blocks=(*pairs, reading), block_size=2 * self.block_size)

    def _with_evidence(self, reading: Level, notable: float) -> "Score":
        error = self.error(reading)
        depth = max(self.dip_depth, notable, error)  # evidence of a dip within the noise would never drain

        def errors_below(level: float) -> float:
            if not error:
                return LIKELY_ERRORS if reading.mean < level else -LIKELY_ERRORS
            return clamp((level - reading.mean) / error, -LIKELY_ERRORS, LIKELY_ERRORS)

        dip = clamp(self.dip_evidence + errors_below(self.best - depth), 0.0, SURE_ERRORS)
        fall = clamp(self.fall_evidence + errors_below(self.best - 2 * depth), 0.0, 2 * SURE_ERRORS)
        has_dipped = dip > 0 if self.has_dipped else dip == SURE_ERRORS
        return replace(self, dip_evidence=dip, fall_evidence=fall if dip else 0.0, has_dipped=has_dipped)
