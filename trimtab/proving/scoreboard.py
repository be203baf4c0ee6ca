"""Keeps a run's score: the held-out reward at fixed times, beside what the run itself measured and chose by then."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np

from controller.observation import BatchReading, Observation
from controller.signals.gain_sum import GainSum
from sampler.torch_engine import TorchEngine
from trimtab.live.scoring import Scoring
from trimtab.preflight.checks import CheckedJob
from trimtab.proving.checks import inputs_of
from trimtab.proving.curve import Point
from trimtab.proving.held_out import CommonDraws, Rewards, held_out_rewards, mean_and_error
from trimtab.proving.user_code import UserCode

COMMON_SEED = 2**31
"""It is above every run's seed."""

_starts: dict[str, Rewards] = {}


class Scoreboard:
    def __init__(self, checked: CheckedJob, engine: TorchEngine, code: UserCode, scoring: Scoring) -> None:
        self.points: list[Point] = []
        self.gain = GainSum()
        """That of the present weights. Whoever steers the run keeps it up to date."""
        self.updates = 0
        self._checked = checked
        self._engine = engine
        self._code = code
        self._scoring = scoring
        self._drift_loss = 0.0
        self._steps = 0
        self._settings: dict[str, float] = {}
        self._batches: list[BatchReading] = []  # since the latest point
        self._first: Rewards = []
        self._latest: Rewards = []

    def count(self, observation: Observation, learning_rate: float) -> None:
        trainer = observation.trainer
        self._steps += 1
        self.updates += trainer.grad_norm is not None
        if trainer.reward_gain is not None:
            self._drift_loss += trainer.drift_loss or 0.0
        self._settings = observation.knobs._asdict() | {"learning_rate": learning_rate}
        self._batches.append(observation.batch)

    def evaluate(self, time_s: float) -> Point:
        """Add the point of this time. Runs of one job start from the same weights, so they share the first rewards."""
        if self.points:
            rewards = self._measure()
        else:
            inputs = inputs_of(self._checked.job)
            if inputs not in _starts:
                _starts[inputs] = self._measure()
            rewards = self._first = self._latest = _starts[inputs]
        reward, error = mean_and_error(rewards)
        whole_gain, whole_gain_error = self.gain.whole or (None, None)
        point = Point(
            hours=time_s / 3600,
            reward=reward,
            error=error,
            rise_error=mean_and_error(rewards, self._first)[1],
            change_error=mean_and_error(rewards, self._latest)[1],
            prompts=sum(int(np.isfinite(each).sum()) for each in rewards),
            steps=self._steps,
            steps_with_gain=self.gain.steps,
            gain=self.gain.total,
            gain_error=math.sqrt(self.gain.variance),
            drift_loss=self._drift_loss,
            settings=self._settings,
            workload=_workload(self._batches),
            bridged_steps=self.gain.bridge.steps,
            whole_gain=whole_gain,
            whole_gain_error=whole_gain_error,
        )
        self.points.append(point)
        self._latest = rewards
        self._batches = []
        return point

    def evaluate_for_the_job(self, step: int) -> tuple[float, float]:
        """The reward and its error as a live run would measure them: with fresh draws, at `eval.temperature`."""
        job = self._checked.job
        temperature = job.rollout.temperature if job.eval.temperature is None else job.eval.temperature
        seed = hash((job.train.seed, step)) % 2**31
        engine = TorchEngine(replace(self._engine.config, temperature=temperature, seed=seed), self._engine.model)
        with self._code.seeded(seed):
            return mean_and_error(held_out_rewards(self._checked, engine, self._code, self._scoring))

    def _measure(self) -> Rewards:
        engine = CommonDraws(self._engine.config, self._engine.model)
        with self._code.seeded(COMMON_SEED):
            return held_out_rewards(self._checked, engine, self._code, self._scoring)


def _workload(batches: list[BatchReading]) -> dict[str, float]:
    """These batches, in the keys of a scenario's `[[phase]]` and `[environment]`."""
    if not batches:
        return {}
    lengths = np.array([group for batch in batches for group in batch.response_tokens])
    within = _lognormal_sigma(lengths.var(axis=1, ddof=1).mean() / (lengths.mean(axis=1) ** 2).mean())
    workload = {
        "prompt_tokens": fmean(batch.prompt_tokens_mean for batch in batches),
        "response_tokens": float(lengths.mean()),
        "length_sigma": max(within, _lognormal_sigma(lengths.var() / lengths.mean() ** 2)),
        "within_group_sigma": within,
        "zero_advantage_share": sum(batch.skipped_groups for batch in batches) / len(lengths),
    }
    if episodes := [episode for batch in batches for group in batch.episodes for episode in group]:
        calls = sum(episode.turns - 1 for episode in episodes)
        workload["turns"] = 1 + calls / len(episodes)
        workload["observation_tokens"] = sum(episode.observation_tokens for episode in episodes) / max(1, calls)
    return workload


def _lognormal_sigma(relative_variance: float) -> float:
    """The spread of the logarithms themselves would let a few very short responses imply a long tail."""
    return math.sqrt(math.log1p(relative_variance))
