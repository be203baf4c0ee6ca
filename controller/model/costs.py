"""The time that each kind of work takes, for one model on one kind of slot."""

import math
from dataclasses import dataclass, replace

from controller.model.fitting import Array
from controller.model.latency import LatencyCurve

UNMEASURED_FACTOR = 3.0
"""Until it is timed, a switch of roles is guessed at so many weight loads, and may cost so many times the guess."""


@dataclass(frozen=True)
class Costs:
    latency: LatencyCurve
    prefill_token_s: float
    kv_capacity_tokens: float
    train_base_s: float
    train_token_s: float
    """The time to train on one token, on one slot."""
    train_sharding_s: float = 0.0
    """The extra time of a step that is sharded over more than one slot."""
    publish_s: float = 0.0
    """The trainer's time to publish new weights."""
    load_s: float = 0.0
    """A sampler's time to load new weights."""
    lend_s: float = 0.0
    """The time to wake a trainer slot's engine, load its weights, and put it back to sleep."""
    reward_s: float = 0.0
    """The time that one reward worker takes to score a group."""
    move_s: float = 0.0
    """The time for which the trainer pauses in a role move."""
    reward_workers: float = math.inf

    def slowed(self, sampling: float, training: float) -> "Costs":
        return replace(
            self,
            latency=self.latency.slowed(sampling),
            prefill_token_s=self.prefill_token_s * sampling,
            train_base_s=self.train_base_s * training,
            train_sharding_s=self.train_sharding_s * training,
            train_token_s=self.train_token_s * training,
        )

    def train_s(self, tokens: Array, trainers: Array) -> Array:
        return self.train_base_s + self.train_sharding_s * (trainers > 1) + self.train_token_s * tokens / trainers
