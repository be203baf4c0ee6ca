"""A small neural network in numpy, and Adam. The network gives the next token's probabilities in every context."""

from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from trainer.config import ADAM_BETAS, ADAM_EPSILON
from trainer.moments import moment_factors

Floats = NDArray[np.float32]

HIDDEN = 48


class Network:
    """Two hidden layers with ReLU. Its weights are one flat vector, which the caller keeps."""

    def __init__(self, features: Floats, vocabulary: int) -> None:
        """`features` has a row for each context."""
        self._features = features
        self._shapes = list(pairwise((features.shape[1], HIDDEN, HIDDEN, vocabulary)))
        self._edges = list(accumulate((rows * columns for rows, columns in self._shapes), initial=0))

    def random_weights(self, rng: np.random.Generator) -> Floats:
        layers = [rng.standard_normal(rows * columns, np.float32) / rows**0.5 for rows, columns in self._shapes]
        return np.concatenate(layers)

    def forward(self, weights: Floats) -> tuple[Floats, list[Floats]]:
        """Return the log-probabilities by context and token, and each layer's input, which `gradient` needs."""
        *hidden, head = self._layers(weights)
        inputs = [self._features]
        for layer in hidden:
            inputs.append(np.maximum(inputs[-1] @ layer, 0))
        logits = inputs[-1] @ head
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)), inputs

    def gradient(self, weights: Floats, forward: tuple[Floats, list[Floats]], coefficients: Floats) -> Floats:
        """The gradient of the loss `-sum(coefficients * log-probabilities)`."""
        logprobs, inputs = forward
        upstream = np.exp(logprobs) * coefficients.sum(axis=1, keepdims=True) - coefficients
        parts = []
        for layer, given in zip(reversed(self._layers(weights)), reversed(inputs), strict=True):
            parts.append((given.T @ upstream).ravel())
            if given is not self._features:
                upstream = (upstream @ layer.T) * (given > 0)
        return np.concatenate(parts[::-1])

    def _layers(self, weights: Floats) -> list[Floats]:
        return [weights[a:b].reshape(shape) for (a, b), shape in zip(pairwise(self._edges), self._shapes, strict=True)]


class Adam:
    """The weights and the optimizer's state. A step replaces the arrays, so a shallow copy is a snapshot."""

    def __init__(self, weights: Floats) -> None:
        self.weights = weights
        self.steps = 0
        self._mean = np.zeros_like(weights)
        self.mean_square = np.zeros_like(weights)

    def step(self, gradient: Floats, learning_rate: float, growth: float = 1.0) -> None:
        first, second = ADAM_BETAS
        norm_squared = float(gradient @ gradient)
        mean_kept, square_kept = moment_factors(growth, norm_squared, float(self.mean_square.sum()), self.steps)
        self.steps += 1
        self._mean = first * mean_kept * self._mean + (1 - first) * gradient
        self.mean_square = second * square_kept * self.mean_square + (1 - second) * gradient**2
        scales = np.sqrt(self.mean_square / (1 - second**self.steps)) + ADAM_EPSILON
        self.weights = self.weights - learning_rate / (1 - first**self.steps) * self._mean / scales
