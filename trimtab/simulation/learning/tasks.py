"""The tasks of the real learner: their prompts, their reward, and the pretrained weights that a run starts from.

A prompt is a topic and a row of symbols. The right response has a token for each symbol, given by a fixed rule of the
topic, the symbol and the token before. So one wrong token spoils the rest, as a slip does in a chain of reasoning.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.simulation.learning.network import Adam, Floats, Network

Ints = NDArray[np.int64]
TaskName = Literal["dense", "sparse", "noisy", "long", "mixed"]

TOPICS, SYMBOLS, VOCABULARY = 4, 8, 8
CONTEXTS = (TOPICS, SYMBOLS, VOCABULARY)
HELD_OUT_PROMPTS = 256
PRETRAINING_STEPS = 200
PRETRAINING_RATE = 0.01


@dataclass(frozen=True)
class Difficulty:
    tokens: int
    """The length of a response."""
    credit_every: int
    """A response earns credit for each run of this many right tokens, up to its first slip."""
    judge_noise: float
    """The standard deviation of the noise that is added to a training reward."""
    head_start: float
    """How far pretraining lifts the right token's logit above the others, which have a standard deviation of 1."""
    seed: int


DIFFICULTIES: dict[TaskName, Difficulty] = {
    "dense": Difficulty(tokens=3, credit_every=1, judge_noise=0.0, head_start=1.0, seed=1),
    "sparse": Difficulty(tokens=5, credit_every=5, judge_noise=0.0, head_start=2.5, seed=2),
    "noisy": Difficulty(tokens=4, credit_every=1, judge_noise=0.7, head_start=2.0, seed=3),
    "long": Difficulty(tokens=24, credit_every=4, judge_noise=0.0, head_start=4.0, seed=4),
    "mixed": Difficulty(tokens=10, credit_every=5, judge_noise=0.3, head_start=3.2, seed=5),
}


class Prompts(NamedTuple):
    """Each array has a row for each prompt, and a column for each token of the response."""

    contexts: Ints
    """The number of each token's context if the token before it is 0. Add that token to get the real one."""
    answers: Ints


class Task:
    def __init__(self, difficulty: Difficulty) -> None:
        self.difficulty = difficulty
        rng = np.random.default_rng(difficulty.seed)
        parts = np.indices(CONTEXTS).reshape(len(CONTEXTS), -1)
        features = np.hstack([np.eye(size, dtype=np.float32)[part] for size, part in zip(CONTEXTS, parts, strict=True)])
        self.network = Network(features, VOCABULARY)
        self._rule = self._random_logits(rng).argmax(axis=1)
        self._held_out = self.prompts(rng, HELD_OUT_PROMPTS)
        self.pretrained = self._pretrained(rng)

    def prompts(self, rng: np.random.Generator, count: int) -> Prompts:
        """Draw prompts. Some symbols are much rarer than others, as words are."""
        frequencies = 1 / np.arange(1, SYMBOLS + 1)
        symbols = rng.choice(SYMBOLS, (count, self.difficulty.tokens), p=frequencies / frequencies.sum())
        contexts = (rng.integers(TOPICS, size=(count, 1)) * SYMBOLS + symbols) * VOCABULARY
        answers = np.empty_like(contexts)
        before = 0
        for place in range(self.difficulty.tokens):
            before = answers[:, place] = self._rule[contexts[:, place] + before]
        return Prompts(contexts, answers)

    def reward(self, right: NDArray[np.bool_] | Floats) -> NDArray[np.float64]:
        """Score responses from whether each token is right, or give their expected score from its probability."""
        every = self.difficulty.credit_every
        credit: NDArray[np.float64] = right.cumprod(axis=-1)[..., every - 1 :: every].mean(axis=-1, dtype=float)
        return credit

    def held_out_reward(self, logprobs: Floats) -> float:
        """The exact expected reward of sampled responses to the held-out prompts, with no noise from the judge."""
        contexts, answers = self._held_out
        before = np.pad(answers[:, :-1], ((0, 0), (1, 0)))
        return float(self.reward(np.exp(logprobs[contexts + before, answers])).mean())

    def _random_logits(self, rng: np.random.Generator) -> Floats:
        logits = self.network.forward(5 * self.network.random_weights(rng))[0]
        logits = logits - logits.mean(axis=0)
        logits -= logits.mean(axis=1, keepdims=True)
        scaled: Floats = logits / logits.std()
        return scaled

    def _pretrained(self, rng: np.random.Generator) -> Floats:
        """Fit the network to a teacher that knows the rule only in part, and has wrong habits of its own."""
        taught = np.exp(self._random_logits(rng) + self.difficulty.head_start * np.eye(VOCABULARY)[self._rule])
        taught = (taught / taught.sum(axis=1, keepdims=True) / len(taught)).astype(np.float32)
        adam = Adam(self.network.random_weights(rng))
        for _ in range(PRETRAINING_STEPS):
            gradient = self.network.gradient(adam.weights, self.network.forward(adam.weights), taught)
            adam.step(gradient, PRETRAINING_RATE)
        return adam.weights


@cache
def task_named(name: TaskName) -> Task:
    return Task(DIFFICULTIES[name])
