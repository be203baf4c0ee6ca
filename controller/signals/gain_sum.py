"""The measured gain, summed over a run. It is part of the controller's state, so it goes back with the weights."""

import math
from dataclasses import dataclass

from controller.observation import TrainerReading


@dataclass(frozen=True)
class GainSum:
    total: float = 0.0
    variance: float = 0.0
    steps: int = 0
    """The steps that the sum covers. A step whose gain is missing is not one of them."""

    def observe(self, reading: TrainerReading) -> "GainSum":
        gain = reading.reward_gain
        error = reading.reward_gain_error
        if gain is None or error is None or not math.isfinite(gain + error * error):
            return self
        return GainSum(self.total + gain, self.variance + error * error, self.steps + 1)
