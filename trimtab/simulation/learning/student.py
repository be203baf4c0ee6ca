"""Trains the small network as the real trainer would: on samples from stale weights, with the same loss and Adam."""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.batch import StepResult
from trainer.config import LossConfig, TrainerConfig
from trainer.ess import sums_by_lag
from trainer.gain import Gain, advantage_weights, gain_terms, measured_gain
from trainer.noise import NoiseEstimate, halves_norms, noise_for_adam
from trimtab.simulation.learning.network import Adam, Floats
from trimtab.simulation.learning.tasks import VOCABULARY, Ints, Task

LOSS = LossConfig()


class TrainedBatch(NamedTuple):
    result: StepResult
    """What the real trainer would report, except that `computed_tokens` is left at 0."""
    entropy: float
    rewards: NDArray[np.float64]
    """A row for each group."""


class Student:
    def __init__(self, task: Task, seed: int, longest_lag: int) -> None:
        self.task = task
        self._rng = np.random.default_rng([seed, 2])
        self._adam = Adam(task.pretrained)
        self._forward = task.network.forward(task.pretrained)
        self._version = 0
        self._ring = longest_lag + 1
        self._logprobs = np.stack([self._forward[0]] * self._ring)  # those of each recent version
        self._edges = _edges_of(self._logprobs)

    @property
    def held_out_reward(self) -> float:
        return self.task.held_out_reward(self._forward[0])

    def snapshot(self) -> Adam:
        return copy.copy(self._adam)

    def restore(self, snapshot: Adam) -> None:
        """Go back to a snapshot. Whatever is trained on afterwards is sampled from it, or from later weights."""
        self._adam = copy.copy(snapshot)
        self._forward = self.task.network.forward(snapshot.weights)
        self._remember(slice(None))

    def step(self, lags: Ints, learning_rate: float, growth: float = 1.0) -> TrainedBatch:
        """Sample a batch and train on it. `lags` says how old the weights are, by group, rollout and token."""
        contexts, tokens, sampled, rewards = self._sample(lags)
        has_gradient = np.ptp(rewards, axis=1) > 0
        result = StepResult(False, 0.0, 0, {}, None, None, None)
        if has_gradient.any():
            logprobs = self._forward[0][contexts, tokens]
            most = np.log(LOSS.max_importance_weight)
            advantages = (rewards - rewards.mean(axis=1, keepdims=True))[:, :, None]
            log_weights = (logprobs - sampled).astype(float)
            masked = (np.exp(logprobs) - np.exp(sampled)) * np.sign(advantages) > LOSS.trust_region
            coefficients = np.exp(np.minimum(log_weights, most)) * advantages * ~masked / lags.size
            norm, noise = self._update(contexts * VOCABULARY + tokens, coefficients, learning_rate, growth)
            result = replace(
                result,
                updated=True,
                grad_norm=norm,
                token_weights=sums_by_lag(log_weights[has_gradient].ravel(), lags[has_gradient].ravel()),
                noise=noise,
                masked_share=float(masked[has_gradient].mean()),
                truncated_share=float((log_weights[has_gradient] > most).mean()),
                gain=_gain(log_weights[has_gradient], lags[has_gradient], rewards[has_gradient], len(rewards)),
            )
        self._version += 1
        self._remember(self._version % self._ring)
        return TrainedBatch(result, -float(sampled.mean()), rewards)

    def _remember(self, versions: int | slice) -> None:
        self._logprobs[versions] = self._forward[0]
        self._edges[versions] = _edges_of(self._forward[0])

    def _sample(self, lags: Ints) -> tuple[Ints, Ints, Floats, NDArray[np.float64]]:
        """Return each token's context, the token and its log-probability, and each rollout's reward."""
        prompts = self.task.prompts(self._rng, len(lags))
        versions = (self._version - lags) % self._ring
        draws = self._rng.random((*lags.shape, 1), np.float32)
        contexts = np.empty_like(lags)
        tokens = np.empty_like(lags)
        before = 0
        for place in range(lags.shape[2]):
            context = contexts[:, :, place] = prompts.contexts[:, None, place] + before
            edges = self._edges[versions[:, :, place], context]
            before = tokens[:, :, place] = (draws[:, :, place] > edges).sum(axis=2)
        rewards = self.task.reward(tokens == prompts.answers[:, None])
        rewards += self.task.difficulty.judge_noise * self._rng.standard_normal(rewards.shape)
        return contexts, tokens, self._logprobs[versions, contexts, tokens], rewards

    def _update(
        self, choices: Ints, coefficients: NDArray[np.float64], learning_rate: float, growth: float
    ) -> tuple[float, NoiseEstimate | None]:
        """Take one step of Adam. Return the gradient's norm, and the reading of its noise that its two halves give."""
        network = self.task.network
        adam = self._adam
        logprobs = self._forward[0]

        def gradient_of(groups: slice) -> Floats:
            summed = np.bincount(choices[groups].ravel(), coefficients[groups].ravel(), logprobs.size)
            return network.gradient(adam.weights, self._forward, summed.astype(np.float32).reshape(logprobs.shape))

        first, second = gradient_of(slice(0, None, 2)), gradient_of(slice(1, None, 2))
        sizes = [len(choices[0::2]), len(choices[1::2])]
        norm = float(np.linalg.norm(first + second))
        clip = TrainerConfig.max_grad_norm / max(norm, TrainerConfig.max_grad_norm)
        sums = list(map(float, halves_norms(first, second, adam.mean_square, clip)))
        adam.step(clip * (first + second), learning_rate, growth)
        self._forward = network.forward(adam.weights)
        return norm, noise_for_adam(sizes, sums) if all(sizes) else None


def _gain(log_weights: NDArray[np.float64], lags: Ints, rewards: NDArray[np.float64], groups: int) -> Gain | None:
    """The arrays cover the groups that have a gradient, by group, rollout and token."""
    lengths = np.full(rewards.size, lags.shape[2])
    weights = np.concatenate([advantage_weights(group) for group in rewards])
    terms = gain_terms(log_weights.ravel(), lags.ravel(), lengths, weights)
    return measured_gain(terms.reshape(*rewards.shape, -1).sum(axis=1), groups)


def _edges_of(logprobs: Floats) -> Floats:
    """The points that divide the range from 0 to 1 among the tokens, by their probabilities."""
    return np.exp(logprobs).cumsum(axis=-1)[..., :-1]
