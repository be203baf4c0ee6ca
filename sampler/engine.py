"""The engine interface.

An engine has no thread of its own: it computes only inside `step`, which adds at most one token to each running
rollout. Between two steps it is paused, so weights change at an exact token and every token knows its version.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sampler.rollout import Rollout

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class EngineConfig:
    model: str
    device: str
    dtype: str
    temperature: float
    stop_tokens: frozenset[int]
    max_context_tokens: int
    max_concurrency: int
    seed: int = 0
    gpu_memory_share: float = 0.8
    cpu_kv_cache_gb: float = 1.0
    devices: int = 1
    """The tensor-parallel size, which only vLLM can raise."""


@dataclass(frozen=True)
class EngineStep:
    """What one step finished, and what it cost."""

    finished: list[Rollout]
    running: int
    kv_tokens: int
    prefill_tokens: int


class Engine(ABC):
    kv_capacity_tokens: int

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.concurrency = config.max_concurrency
        """The most rollouts that run at once. Lowering it lets the running ones finish."""
        self.version: int | None = 0
        """None while the weights can't be trusted: from `sleep`, or a failed load, until the next load."""
        self.asleep = False
        self._waiting: deque[Rollout] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running())

    def submit(self, rollout: Rollout) -> None:
        """Queue a new rollout, or an unfinished one from any engine."""
        longest = len(rollout.prompt) + rollout.max_tokens
        if not rollout.prompt or longest > self.config.max_context_tokens:
            raise ValueError(
                f"a rollout needs a prompt, and at most {self.config.max_context_tokens} tokens in all; "
                f"got {len(rollout.prompt)} prompt tokens and up to {rollout.max_tokens} more"
            )
        self._waiting.append(rollout)

    def step(self) -> EngineStep:
        if self.version is None:
            raise RuntimeError("the engine has no weights: wake it and load some first")
        running, prefill_tokens = self._advance(self.version)
        count, kv_tokens = len(running), sum(rollout.context_tokens for rollout in running)
        finished = self._retire()
        return EngineStep(finished, count, kv_tokens, prefill_tokens)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Replace every weight. Running rollouts keep their KV cache; new ones never use an older prefix."""
        if self.asleep:
            raise RuntimeError("the engine is asleep: wake it before loading weights")
        self.version = None
        self._load(weights)
        self.version = version

    def hand_over(self) -> list[Rollout]:
        """Give up every unfinished rollout."""
        unfinished = [*self._evict(), *self._waiting]
        self._waiting.clear()
        return unfinished

    def sleep(self) -> None:
        """Free the device for a trainer. The weights are discarded."""
        if self.busy:
            raise RuntimeError("the engine has unfinished rollouts: hand them over before it sleeps")
        self._sleep()
        self.asleep, self.version = True, None

    def wake(self) -> None:
        self._wake()
        self.asleep = False

    def _is_finished(self, rollout: Rollout) -> bool:
        tokens = rollout.tokens
        return len(tokens) >= rollout.max_tokens or (bool(tokens) and tokens[-1] in self.config.stop_tokens)

    @abstractmethod
    def read_back_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights that the engine computes with, as far as it keeps them in the form they were sent in."""

    @abstractmethod
    def _running(self) -> list[Rollout]: ...

    @abstractmethod
    def _advance(self, version: int) -> tuple[list[Rollout], int]:
        """Seat waiting rollouts and sample once. Returns those that got a token, and the tokens prefilled."""

    @abstractmethod
    def _retire(self) -> list[Rollout]:
        """Unseat and return the finished rollouts."""

    @abstractmethod
    def _evict(self) -> list[Rollout]:
        """Unseat and return all rollouts."""

    @abstractmethod
    def _load(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    @abstractmethod
    def _sleep(self) -> None: ...

    @abstractmethod
    def _wake(self) -> None: ...
