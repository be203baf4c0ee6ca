"""Measures the latency curve, the trainer's speed, and the costs of weight sync, lending and role moves."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from controller.model.costs import UNMEASURED_FACTOR, Costs
from controller.model.latency import LatencyCurve
from controller.observation import Observation
from controller.policy import Estimation
from controller.signals.average import Average
from controller.signals.knee import KneeSearch
from controller.signals.online_fit import OnlineFit

DECODE_SHARES = (0.5, 0.2, 0.2, 0.1)
"""A first guess at how an engine's time divides: a fixed part, per sequence, per KV token, and prefill."""
TRAIN_SHARES = (0.1, 0.0, 0.9)
"""A first guess at how a training step's time divides: a fixed part, sharding, and per token."""
LONGEST_S = 1e6


@dataclass(frozen=True)
class CostSignals:
    profile: Costs | None = None
    decode: OnlineFit = field(default_factory=lambda: OnlineFit((*DECODE_SHARES, 0.0)))
    knee: KneeSearch = field(default_factory=KneeSearch)
    train: OnlineFit = field(default_factory=lambda: OnlineFit(TRAIN_SHARES))
    publish_s: Average = field(default_factory=Average)
    load_s: Average = field(default_factory=Average)
    lend_s: Average = field(default_factory=Average)
    reward_s: Average = field(default_factory=Average)
    move_s: Average = field(default_factory=Average)
    scoring_s: Average = field(default_factory=Average)

    @classmethod
    def starting_from(cls, profile: Costs | None) -> "CostSignals":
        blank = cls(profile)
        if profile is None:
            return blank
        train = [profile.train_base_s, profile.train_sharding_s, profile.train_token_s]
        shaped = blank._shaped_like(profile.latency, profile.prefill_token_s)
        return replace(shaped, train=replace(blank.train, shape=np.array(train)))

    def _shaped_like(self, curve: LatencyCurve, prefill_token_s: float) -> "CostSignals":
        shape = np.array([curve.base_s, curve.per_sequence_s, curve.per_kv_token_s, prefill_token_s, curve.past_knee_s])
        knee = replace(self.knee, sequences=curve.knee_sequences if curve.past_knee_s else np.inf)
        return replace(self, decode=OnlineFit(self.decode.guessed_shares, shape), knee=knee)

    def observe(self, observation: Observation, settings: Estimation) -> "CostSignals":
        def averaged(average: Average, seconds: float | None) -> Average:
            sane = seconds is not None and 0 <= seconds < LONGEST_S
            return average.add(average.clipped(seconds) if sane else None, observation.step, settings.half_life_steps)

        if observation.moved:  # skip the timings: new ranks are cold, and engines prefill the rollouts handed over
            return replace(self, move_s=averaged(self.move_s, observation.move_s))
        trainer = observation.trainer
        ranks = observation.trainer_ranks
        half_lives = settings.half_life_steps, settings.shape_half_life_steps
        signals = self._with_decode(observation, settings)
        if trainer.computed_tokens > 0:
            is_sharded = ranks > 1
            features = np.array([[1.0, is_sharded, trainer.computed_tokens / ranks]])
            train = self.train.add(features, np.array([trainer.train_s]), np.ones(1), observation.step, half_lives)
            signals = replace(signals, train=train, publish_s=averaged(self.publish_s, trainer.publish_s))
        lend_s = observation.slot_s.get("switching", 0) / ranks if observation.lent else None
        return replace(
            signals,
            load_s=averaged(self.load_s, observation.samplers.load_s),
            lend_s=averaged(self.lend_s, lend_s),
            reward_s=averaged(self.reward_s, observation.batch.reward_s),
            scoring_s=averaged(self.scoring_s, observation.batch.scoring_s or None),
        )

    def _with_decode(self, observation: Observation, settings: Estimation) -> "CostSignals":
        readings = [reading for reading in observation.samplers.decode if 0 < reading.steps <= reading.sequences < 1e15]
        if not readings:
            return self
        step = observation.step
        steps, tokens, kv_tokens, prefill_tokens, seconds = np.array(readings, dtype=float).T
        sequences = tokens / steps
        past_knee = steps * np.maximum(0, sequences - self.knee.sequences)
        features = np.column_stack([steps, tokens, kv_tokens, prefill_tokens, past_knee])
        half_lives = settings.half_life_steps, settings.shape_half_life_steps
        decode = self.decode.add(features, seconds, steps, step, half_lives)

        if self.decode.shape is None and decode.shape is not None:
            # A reading with little prefill makes a wild guess of it, but a token costs no more there than in decoding.
            base, per_sequence, per_kv_token, prefill, hinge = decode.shape
            shape = np.array([base, per_sequence, per_kv_token, min(prefill, per_sequence), hinge])
            decode = replace(decode, shape=shape)
        signals = replace(self, decode=decode)
        if decode.shape is None:
            return signals

        _, _, _, prefill_token_s, _ = decode.coefficients
        latencies_s = (seconds - prefill_token_s * prefill_tokens) / steps
        signals = replace(signals, knee=self.knee.add(np.column_stack([sequences, kv_tokens / steps, latencies_s])))
        curve = None if step % settings.max_age_steps else signals.knee.better_curve()
        if curve is None:
            return signals
        signals = signals._shaped_like(curve, prefill_token_s)
        return replace(signals, decode=replace(signals.decode, level=decode.level._replace(mean=1.0)))

    @property
    def _lend_s(self) -> float:
        return self.lend_s.mean_or(self.profile.lend_s if self.profile else UNMEASURED_FACTOR * self.load_s.mean)

    @property
    def guessed_move_s(self) -> float:
        return self.profile.move_s if self.profile else self._lend_s

    def extremes(self, costs: Costs) -> tuple[Costs, ...]:
        """The costs if sampling is as fast and training as slow as their intervals allow, and the other way round."""
        decode_error = 1 + self.decode.level.relative_margin
        train_error = 1 + self.train.level.relative_margin
        if not self.lend_s.samples and not self.profile:
            costs = replace(costs, lend_s=costs.lend_s * UNMEASURED_FACTOR)
        # Two independent errors rarely both reach the ends of their intervals: they add as squares.
        sampling, training = (error ** (1 / math.sqrt(2)) for error in (decode_error, train_error))
        publish_s = costs.publish_s / (1 + self.publish_s.relative_margin) if costs.publish_s else 0.0
        fast_trainer = replace(costs.slowed(sampling, 1 / training), publish_s=publish_s)
        return fast_trainer, costs.slowed(1 / sampling, training)

    def against_a_move(self, costs: Costs, direction: int) -> Costs:
        """The costs if more trainers (1) help as little, or fewer (-1) harm as much, as the readings allow."""
        base_s, sharding_s, token_s = self.train.tilted(-direction)
        return replace(costs, train_base_s=base_s, train_sharding_s=sharding_s, train_token_s=token_s)

    def estimate(self, kv_capacity_tokens: int | None, reward_workers: int | None = None) -> Costs:
        base, per_sequence, per_kv_token, prefill, past_knee = self.decode.coefficients
        train_base, sharding, train_token = self.train.coefficients
        load_s = self.load_s.mean_or(self.profile.load_s if self.profile else 0.0)
        return Costs(
            latency=LatencyCurve(base, per_sequence, per_kv_token, min(self.knee.sequences, 1e9), past_knee),
            prefill_token_s=prefill,
            kv_capacity_tokens=kv_capacity_tokens or np.inf,
            train_base_s=train_base,
            train_token_s=train_token,
            train_sharding_s=sharding,
            publish_s=self.publish_s.mean,
            load_s=load_s,
            lend_s=self._lend_s,
            reward_s=self.scoring_s.mean_or(self.reward_s.mean),
            reward_workers=reward_workers if reward_workers and self.scoring_s.samples else np.inf,
            move_s=self.move_s.mean_or(self.guessed_move_s),
        )
