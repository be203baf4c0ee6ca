"""Measures the held-out reward of an engine's weights, at the training temperature, without disturbing that engine.

Every evaluation of every run uses the same random numbers for the same prompt, response and position. So a response
changes only where the model has, and the difference between two evaluations is far less noisy than either.
"""

import math
from functools import cache, partial
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampler.torch_engine import TorchEngine
from trimtab.errors import RunError
from trimtab.live.pass_rates import MAX_FAILED_SHARE
from trimtab.live.scoring import Scoring
from trimtab.preflight.checks import CheckedJob
from trimtab.proving.sampling import Play, Sampling
from trimtab.proving.user_code import UserCode

NOISE_OFFSETS = 2**21
ROLLOUTS_AT_ONCE = 256

Rewards = list[NDArray[np.float64]]
"""For each held-out set, the mean reward of each of its prompts. It is NaN where the reward failed."""


class CommonDraws(TorchEngine):
    """Samples by the Gumbel-max trick, with noise that depends only on the rollout and the position."""

    def _draw(self, logits: Tensor, version: int) -> None:
        offsets = [hash((each.group_id, each.index, each.context_tokens)) % NOISE_OFFSETS for each in self._rows]
        noise = _gumbel_windows(logits.shape[1])[offsets]
        tokens = noise.add_(logits, alpha=1 / self.config.temperature).argmax(dim=-1)
        for rollout, token in zip(self._rows, tokens.tolist(), strict=True):
            rollout.append(token, 0.0, version)


@cache
def _gumbel_windows(vocabulary: int) -> Tensor:
    """Overlapping windows on one long run of noise. Two of them give no token the same number."""
    noise = np.random.default_rng(0).gumbel(size=NOISE_OFFSETS + vocabulary)
    return torch.from_numpy(noise).float().unfold(0, vocabulary, 1)


def held_out_rewards(checked: CheckedJob, engine: TorchEngine, code: UserCode, scoring: Scoring) -> Rewards:
    """Sample and score every held-out set, on an engine that has nothing else to do."""
    held_out = checked.held_out
    assert held_out
    job = checked.job
    at_once = min(ROLLOUTS_AT_ONCE, job.environment.max_episodes) if job.environment else ROLLOUTS_AT_ONCE
    sampling = Sampling(checked, engine, code, held_out.prompts, partial(scoring.rewards, held_out.prompts))
    waiting = [each for sample in held_out.samples.values() for each in sample.tokens.items()]
    plays: dict[int, Play] = {}
    running = 0
    while waiting or running:
        while waiting and (not running or running + job.eval.samples <= at_once):
            row, prompt = waiting.pop()
            plays[row] = sampling.start(row, row, prompt, job.eval.samples)
            for turn in plays[row].first_turns:
                sampling.seat(turn)
                running += 1
        for turn in sampling.step():
            if turn.following:
                sampling.seat(turn.following)
            else:
                running -= 1
    return [_rewards_of([plays[row] for row in sample.tokens]) for sample in held_out.samples.values()]


def _rewards_of(plays: list[Play]) -> NDArray[np.float64]:
    errors = [play.error for play in plays if play.error]
    if len(errors) > MAX_FAILED_SHARE * len(plays):
        raise RunError(f"{len(errors)} of {len(plays)} held-out prompts couldn't be scored: {errors[0]}")
    return np.array([math.nan if play.error else fmean(play.score.rewards) for play in plays])


def mean_and_error(rewards: Rewards, before: Rewards | None = None) -> tuple[float, float]:
    """The mean reward, or its rise since `before`, and the standard error over prompts. Each set counts alike."""
    values = [now - then for now, then in zip(rewards, before, strict=True)] if before else rewards
    sets = [each[~np.isnan(each)] for each in values]
    variance = sum(each.var() / max(1, len(each) - 1) for each in sets)
    return float(np.mean([each.mean() for each in sets])), math.sqrt(variance) / len(sets)
