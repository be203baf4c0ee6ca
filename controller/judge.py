"""The one judge of a change. The controller's review and the report both compare goodput before and after it here.

A step that trained nothing is fast, and earns nothing, so it is no reading. Steps also get faster or slower for reasons
that no change caused: responses grow, or fewer groups have a gradient to compute. A verdict must hold whether such a
drift slowed the run in full proportion or not at all.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from controller.model.fitting import Array
from controller.model.goodput import Learning

SAME_LENGTH_FACTOR = 1.25
"""Beyond this change in response length, the time may have changed more than in proportion, so there is no verdict."""
SAME_GRADIENT_SHARE_FACTOR = 2.0
"""Beyond this change in the share of groups with a gradient, a step is worth too much more or less to be compared."""
STEP_SCATTER = 0.5
"""A lone step may be off the usual pace by this share, as its batch may have been waiting already."""
SMALLEST_EFFECT = 0.01

Verdict = Literal["helped", "hurt", "unclear"]


class Side(NamedTuple):
    """The steps on one side of a change. Each field has one value a step."""

    progress: Array
    seconds: Array
    response_tokens: Array
    """The mean length. Only its ratio between the sides matters, and NaN counts as no change."""
    taught_share: Array
    """The share of the step's groups whose rewards gave a gradient. It is 0 if the step trained nothing."""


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
    def same_lengths(self) -> bool:
        return 1 / SAME_LENGTH_FACTOR < 1 + self.length_change < SAME_LENGTH_FACTOR

    @property
    def slowdowns(self) -> tuple[float, float, float]:
        """The factors by which the drift of the work alone may have slowed a step."""
        longer = 1 + self.length_change
        return 1.0, longer, longer * (1 + self.taught_change)

    @property
    def verdict(self) -> Verdict:
        if self.same_lengths and (1 + self.low) * min(self.slowdowns) > 1 + SMALLEST_EFFECT:
            return "helped"
        if self.same_lengths and (1 + self.high) * max(self.slowdowns) < 1 - SMALLEST_EFFECT:
            return "hurt"
        return "unclear"

    def lost_more_than(self, share: float) -> bool:
        return self.verdict == "hurt" and (1 + self.gain) * max(self.slowdowns) <= 1 - share


def judge(before: Side, after: Side, fewest_steps: int, normal_quantile: float) -> Measurement | None:
    """Measure a change, or return None if its sides can't be compared. The quantile sets the interval's confidence."""
    old_steps = int(np.count_nonzero(before.taught_share))
    new_steps = int(np.count_nonzero(after.taught_share))
    mostly_empty = 2 * old_steps < len(before.seconds) or 2 * new_steps < len(after.seconds)
    if min(old_steps, new_steps) < max(fewest_steps, 1) or mostly_empty:
        return None
    share_ratio = float(after.taught_share.mean() / before.taught_share.mean())
    if not 1 / SAME_GRADIENT_SHARE_FACTOR < share_ratio < SAME_GRADIENT_SHARE_FACTOR:
        return None
    old_goodput, old_scatter = _pace(before)
    new_goodput, new_scatter = _pace(after)
    freedom = max(1, old_steps + new_steps - 2)
    error = math.sqrt((old_scatter + new_scatter) / freedom * (1 / old_steps + 1 / new_steps))
    error = max(error, STEP_SCATTER * math.hypot(1 / old_steps, 1 / new_steps))
    spread = math.exp(_student(normal_quantile, freedom) * error)
    ratio = new_goodput / old_goodput
    old_length = before.response_tokens.mean()
    new_length = after.response_tokens.mean()
    longer = float(new_length / old_length) if old_length > 0 and new_length > 0 else 1.0
    return Measurement(ratio - 1, ratio / spread - 1, ratio * spread - 1, longer - 1, share_ratio - 1)


def recorded_progress(groups: Any, ess: Any, noise_groups: float, lag: Any = 0.0, bias_per_lag: float = 0.0) -> Any:
    """The progress of a recorded step, or of an array of them, at its ESS and a rate that suits its batch."""
    learning = Learning(noise_groups / ess, start_batch_groups=groups, bias_per_lag=bias_per_lag)
    return learning.progress(groups, lag)


def _pace(side: Side) -> tuple[float, float]:
    """The goodput of the steps that trained, and their summed squared deviations from it, relative to a mean step."""
    progress = side.progress[side.taught_share > 0]
    seconds = side.seconds[side.taught_share > 0]
    goodput = progress.sum() / seconds.sum()
    deviations = (progress - goodput * seconds) / progress.mean()
    return float(goodput), float((deviations**2).sum())


def _student(z: float, freedom: int) -> float:
    """The quantile of Student's t that matches the normal quantile `z`, by the Cornish-Fisher expansion."""
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
