"""Learning progress per step, as a share of what a step with no gradient noise would make.

It is `B / (B + phi)`, for a batch of `B` groups and a gradient noise scale `phi` (McCandlish et al.; Pollux).
"""

from dataclasses import dataclass

import numpy as np

from controller.knobs import MOMENTUM
from controller.model.fitting import Array
from controller.model.latency import Number

LEAST_LEFT = 0.02
"""Neither the tokens that were clipped nor a wrong rate are taken to leave less than this share of progress."""


@dataclass(frozen=True)
class Learning:
    noise_groups: float
    """The noise scale `phi` of on-policy samples, in groups."""
    start_batch_groups: int
    """The batch size that the job's learning rate was chosen for."""
    lag_variance: tuple[float, float] = (0.0, 0.0)
    """`(a, b)` in `1 / ESS = 1 + a d + b d^2`, where the drift `d` is the mean lag times the learning rate's scale."""
    bias_per_lag: float = 0.0
    """Progress lost for each step of lag to bias that no signal shows. It comes from the policy or a scenario."""
    rate_scale_bounds: tuple[float, float] = (1.0, 1.0)
    start_rate_scale: float = 1.0
    """The multiple of the job's learning rate that is best at `start_batch_groups`."""
    drift_cost: float = 0.0
    """Progress lost to the drift of a lag of one step at the job's learning rate. It comes from the measured KL."""
    clip_cost: float = 0.0
    """`c` in `exp(-c d)`, the share of progress that is left when the loss has clipped the tokens at a drift of `d`."""
    momentum: float = MOMENTUM
    headroom: float = 1.0
    """How many times higher a rate the noise would allow, by the measured gain.

    A larger batch earns half of its worth by allowing a higher rate. That half fades as noise ceases to be the limit,
    so with endless headroom a step's progress is only the root of `B / (B + phi)`.
    """

    def progress(self, batch_groups: Array, lag: Array) -> Array:
        return self.progress_at(self.noise_groups, batch_groups, lag)

    def progress_at(self, noise_groups: Array | float, batch_groups: Array, lag: Array) -> Array:
        """The progress at another noise scale. A column of noise scales gives a row for each."""
        for_batch = ideal_rate_scale(noise_groups, self.start_batch_groups, batch_groups)
        used_share = 1 / self.headroom
        scale = np.clip(self.start_rate_scale * for_batch**used_share, *self.rate_scale_bounds)
        drift = lag * scale
        linear, square = self.lag_variance
        noise = noise_groups * (1 + drift * (linear + square * drift))
        # Progress is a parabola in the learning rate, so it falls when the bounds keep the rate from its ideal.
        followed = scale / (self.start_rate_scale * for_batch)
        rate_efficiency = np.maximum(followed * (2 - used_share * followed) / (2 - used_share), LEAST_LEFT)
        bias = self.bias_per_lag * lag + self.drift_cost * scale**2 * squared_distance(lag, self.momentum)
        unclipped = np.maximum(np.exp(-self.clip_cost * drift), 1e-20)
        return signal_share(batch_groups, noise) * rate_efficiency * unclipped / (1 + bias)


def signal_share(batch_groups: Number, noise_groups: Number) -> Number:
    """`B / (B + phi)`: the share of a batch's squared gradient that is signal."""
    return batch_groups / (batch_groups + noise_groups)


def unclipped_share(masked: Number) -> Number:
    """The share of a stale step's progress that is left when the loss has dropped this share of its tokens.

    A loss drops the tokens that have moved too far with their advantage. About as many have moved as far against it,
    and those only pull the weights back. So each dropped token costs two.
    """
    share: Number = np.maximum(1 - 2 * masked, LEAST_LEFT)
    return share


def squared_distance(lag: Number, momentum: float = MOMENTUM) -> Number:
    """The squared distance that the weights cover in `lag` steps, where one step covers 1.

    Momentum keeps the steps in line for a while, so it grows as the lag's square at first, and as the lag later.
    """
    covered: Number = (lag * (1 - momentum**2) - 2 * momentum * (1 - momentum**lag)) / (1 - momentum) ** 2
    return covered


def ideal_rate_scale(noise_groups: Number | float, start_batch_groups: int, batch_groups: Number) -> Number:
    """The best multiple of the job's learning rate. Under Adam the best rate goes as `1 / sqrt(1 + phi / B)`."""
    scale: Number = ((1 + noise_groups / start_batch_groups) / (1 + noise_groups / batch_groups)) ** 0.5
    return scale
