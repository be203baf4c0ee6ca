"""The one judge of a change, for the controller's review and the report. It uses measurements, and no formula.

A change of the split, the concurrency or lending leaves learning alone, so it is judged by its *pace*: the time that
the same work takes. A change of the batch, the staleness limit or the rate is judged by the measured gain a second.

Both drift for reasons that no change caused. Responses grow, fewer groups have a gradient to compute, and the gain
rises or falls as the model learns. Each interval allows for that, as well as for noise.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from controller.model.fitting import Array
from controller.model.goodput import Learning
from controller.signals.average import NORMAL_QUANTILE, STEP_SCATTER, student

STEEPEST_POWER = 1.5
"""A step's time grows as a power of the responses' length. It is taken to be 1, and may be anywhere from 0 to this."""

Verdict = Literal["helped", "hurt", "unclear"]


class Steps(NamedTuple):
    """The steps on one side of a change, in order. Each field has one value a step, and NaN for a missing one."""

    seconds: Array
    groups: Array
    response_tokens: Array
    """The mean length."""
    taught_share: Array
    """The share of the step's groups whose rewards gave a gradient. It is 0 if the step trained nothing."""
    gain: Array
    gain_error: Array


@dataclass(frozen=True)
class Measurement:
    """The measured effect of a change. Each field is a share: 0.1 means 10% more after than before."""

    gain: float
    low: float
    high: float
    """The ends of the gain's interval."""
    length_change: float
    taught_change: float

    @property
    def verdict(self) -> Verdict:
        if self.low > 0:
            return "helped"
        return "hurt" if self.high < 0 else "unclear"


class _Estimate(NamedTuple):
    value: float
    variance: float


def judge_pace(before: Steps, after: Steps, normal_quantile: float = NORMAL_QUANTILE) -> Measurement | None:
    """Compare the work done a second, or return None if the sides can't be compared.

    A step that trained nothing is fast, and does no work, so it is no reading. The quantile sets the confidence.
    """
    if not (_mostly_trained(before) and _mostly_trained(after)):
        return None
    longer, more_taught = _drift(before, after)
    by_tokens = _has_lengths(before) and _has_lengths(after)
    old = _pace(before, by_tokens)
    new = _pace(after, by_tokens)
    ratio = new.value / old.value
    freedom = np.count_nonzero(before.taught_share) + np.count_nonzero(after.taught_share) - 2
    error = math.sqrt(old.variance / old.value**2 + new.variance / new.value**2)
    spread = math.exp(student(normal_quantile, int(freedom)) * error)
    by_length = [longer ** (power - 1) for power in (0, STEEPEST_POWER)]
    low = ratio / spread * min(by_length) * min(1, more_taught)
    high = ratio * spread * max(by_length) * max(1, more_taught)
    return Measurement(ratio - 1, low - 1, high - 1, longer - 1, more_taught - 1)


def judge_gain(before: Steps, after: Steps, normal_quantile: float = NORMAL_QUANTILE) -> Measurement | None:
    """Compare the measured gain a second. Return None if too few steps have one, or if none was clear before.

    The gain changes by itself as a model learns. So the interval spans two comparisons: of the sides' means, and of
    their trends where they meet the change.
    """
    if not all(_mostly_measured(side) and _mostly_trained(side) for side in (before, after)):
        return None
    quantile = student(normal_quantile, _freedom(before) + _freedom(after))
    old_mean, old_end = _gains_a_second(before, change_at=len(before.seconds))
    new_mean, new_start = _gains_a_second(after, change_at=-1)
    of_means = _ratio_interval(new_mean, old_mean, quantile)
    of_trends = _ratio_interval(new_start, old_end, quantile)
    if of_means is None or of_trends is None:
        return None
    longer, more_taught = _drift(before, after)
    # Longer responses and fewer groups with a gradient may have lowered the gain a second, each in proportion or less.
    drifts = (1, longer, 1 / more_taught, longer / more_taught)
    ends = [end * drift for end in (*of_means, *of_trends) for drift in drifts]
    return Measurement(new_mean.value / old_mean.value - 1, min(ends) - 1, max(ends) - 1, longer - 1, more_taught - 1)


def _mostly_trained(side: Steps) -> bool:
    """Whether at least half of the steps trained, and at least two did."""
    return bool(np.count_nonzero(side.taught_share) >= max(2, len(side.seconds) / 2))


def _mostly_measured(side: Steps) -> bool:
    """Whether at least half of the steps have a gain, and more do than a line would fit exactly."""
    return bool(np.count_nonzero(_has_gain(side)) >= len(side.seconds) / 2) and _freedom(side) > 0


def _freedom(side: Steps) -> int:
    """The degrees of freedom that are left after a line is fitted to the gains."""
    return int(np.count_nonzero(_has_gain(side))) - 2


def _has_gain(side: Steps) -> NDArray[np.bool_]:
    known: NDArray[np.bool_] = np.isfinite(side.gain + side.gain_error)
    return known


def _has_lengths(side: Steps) -> bool:
    return bool((side.response_tokens > 0).all())


def _drift(before: Steps, after: Steps) -> tuple[float, float]:
    """The factors by which the responses' length and the share of groups with a gradient have changed."""
    longer = 1.0
    if _has_lengths(before) and _has_lengths(after):
        old, new = (np.average(side.response_tokens, weights=side.groups) for side in (before, after))
        longer = float(new / old)
    return longer, float(after.taught_share.mean() / before.taught_share.mean())


def _pace(side: Steps, by_tokens: bool) -> _Estimate:
    """The tokens, or else the groups, that were trained on in a second."""
    trained = side.taught_share > 0
    work = side.groups * side.response_tokens if by_tokens else side.groups
    return _rate(work[trained], side.seconds[trained])


def _rate(work: Array, seconds: Array) -> _Estimate:
    steps = len(seconds)
    rate = work.sum() / seconds.sum()
    deviations = (work - rate * seconds) / work.mean()
    scatter = (deviations**2).sum() * steps / (steps - 1) + STEP_SCATTER**2
    return _Estimate(float(rate), float(rate**2 * scatter / steps**2))


def _gains_a_second(side: Steps, change_at: int) -> tuple[_Estimate, _Estimate]:
    """The mean gain a second, and the same at the change's position among the steps, by the line that fits them."""
    known = np.flatnonzero(_has_gain(side))
    gains = side.gain[known]
    offsets = known - known.mean()
    slope = (offsets @ gains) / (offsets @ offsets)
    residuals = gains - gains.mean() - slope * offsets
    # Steps' true gains differ too, so their scatter may be more than their errors explain.
    scatter = max((residuals @ residuals) / _freedom(side), (side.gain_error[known] ** 2).mean())
    distance = change_at - known.mean()
    mean = _Estimate(gains.mean(), scatter / len(known))
    at_change = _Estimate(mean.value + slope * distance, mean.variance + scatter * distance**2 / (offsets @ offsets))
    steps_a_second = _rate(np.ones(len(side.seconds)), side.seconds)
    return _product(mean, steps_a_second), _product(at_change, steps_a_second)


def _product(one: _Estimate, other: _Estimate) -> _Estimate:
    variance = one.variance * other.value**2 + other.variance * one.value**2
    return _Estimate(float(one.value * other.value), float(variance))


def _ratio_interval(top: _Estimate, bottom: _Estimate, quantile: float) -> tuple[float, float] | None:
    """Fieller's interval for the ratio. It has no ends unless `bottom` is surely positive."""
    margin = bottom.value**2 - quantile**2 * bottom.variance
    if bottom.value <= 0 or margin <= 0:
        return None
    middle = top.value * bottom.value / margin
    reach = quantile * math.sqrt(top.value**2 * bottom.variance + top.variance * margin) / margin
    return middle - reach, middle + reach


def recorded_progress(groups: Any, ess: Any, noise_groups: float, lag: Any = 0.0, bias_per_lag: float = 0.0) -> Any:
    """The progress of a recorded step, or of an array of them, at its ESS and a rate that suits its batch."""
    learning = Learning(noise_groups / ess, start_batch_groups=groups, bias_per_lag=bias_per_lag)
    return learning.progress(groups, lag)
