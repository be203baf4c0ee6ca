"""The engine interface.

An engine has no thread of its own: it computes only inside `step`, which adds at most one token to each running
rollout. Between two steps it is paused, so weights change at an exact token and every token knows its version.
"""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from sampler.rollout import Rollout
from sampler.stop_strings import StopStrings

if TYPE_CHECKING:
    from torch import Tensor

KEPT_STOP_SETS = 256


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
    """The tensor-parallel size. Only the vLLM engine supports more than 1."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Values that replace those in the model's config. Only the torch engine needs them."""
    stop_strings: tuple[str, ...] = ()
    """An engine knows only tokens, so these need a call of its `decode_with`."""


@dataclass(frozen=True)
class EngineStep:
    """The rollouts that one engine step finished, and the work that the step did."""

    finished: list[Rollout]
    running: int
    kv_tokens: int
    prefill_tokens: int


class Engine(ABC):
    kv_capacity_tokens: int

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.concurrency = config.max_concurrency
        """The number of seats: the most rollouts that run at once. If it is lowered, running rollouts still finish."""
        self.version: int | None = 0
        """The version of the weights. It is None after `sleep` or a failed load, until the next load succeeds."""
        self.asleep = False
        self._stop_strings: Callable[[tuple[str, ...]], StopStrings] | None = None
        self._waiting: deque[Rollout] = deque()
        self._waking = secrets.token_hex(8)
        self._loads = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running())

    def decode_with(self, decode: Callable[[list[int]], str]) -> None:
        """Give the engine the tokenizer's `decode`, without which it can't tell a stop string."""
        self._stop_strings = lru_cache(KEPT_STOP_SETS)(partial(StopStrings, decode=decode))

    def submit(self, rollout: Rollout) -> None:
        """Queue a new rollout, or an unfinished one that any engine handed over."""
        longest = len(rollout.prompt) + rollout.max_tokens
        if not rollout.prompt or longest > self.config.max_context_tokens:
            raise ValueError(
                f"a rollout needs a prompt, and at most {self.config.max_context_tokens} tokens in all; "
                f"got {len(rollout.prompt)} prompt tokens and up to {rollout.max_tokens} more"
            )
        self._waiting.append(rollout)

    def step(self) -> EngineStep:
        """Fill free seats, add a token to the running rollouts, and return those that finished."""
        if self.version is None:
            raise RuntimeError("the engine has no weights: wake it and load some first")
        running, prefill_tokens = self._advance(self.version)
        count = len(running)
        kv_tokens = sum(rollout.context_tokens for rollout in running)
        finished = self._retire()
        for rollout in finished:
            rollout.cut_off = not self._has_stopped(rollout)
        return EngineStep(finished, count, kv_tokens, prefill_tokens)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        """Replace every weight, and any buffers given. Running rollouts keep their KV cache, and so do episodes
        between two turns, but new ones never reuse an older prefix."""
        if self.asleep:
            raise RuntimeError("the engine is asleep: wake it before loading weights")
        self.version = None
        self._loads += 1
        self._load(weights)
        self.version = version

    def hand_over(self) -> list[Rollout]:
        """Remove and return every unfinished rollout, so that another engine can continue it."""
        unfinished = [*self._evict(), *self._waiting]
        self._waiting.clear()
        return unfinished

    def sleep(self) -> None:
        """Free the device for a trainer. The weights are discarded."""
        if self.busy:
            raise RuntimeError("the engine has unfinished rollouts: hand them over before it sleeps")
        self._sleep()
        self.asleep = True
        self.version = None
        self._waking = secrets.token_hex(8)

    def wake(self) -> None:
        self._wake()
        self.asleep = False

    @abstractmethod
    def reseed(self, seed: int) -> None:
        """Start the random draws afresh from this seed."""

    def _prefix_tag(self, rollout: Rollout) -> str:
        """Name the weights whose cached prefixes the rollout may use. It counts loads, as a rollback reuses versions.

        A later turn keeps its episode's tag, unless that is from another engine or from before a sleep.
        """
        if not rollout.is_turn:
            return f"{self._waking}-{self._loads}"
        if not (rollout.prefix_tag and rollout.prefix_tag.startswith(self._waking)):
            rollout.prefix_tag = f"{self._waking}-{self._loads}"
        return rollout.prefix_tag

    def _is_finished(self, rollout: Rollout) -> bool:
        return len(rollout.tokens) >= rollout.max_tokens or self._has_stopped(rollout)

    def _has_stopped(self, rollout: Rollout) -> bool:
        tokens = rollout.tokens
        if not tokens:
            return False
        if tokens[-1] in self.config.stop_tokens:
            return True
        strings = self.config.stop_strings + rollout.stop
        return bool(strings and self._stop_strings and self._stop_strings(strings).reached(tokens))

    def _temperature(self, rollout: Rollout) -> float:
        return self.config.temperature if rollout.temperature is None else rollout.temperature

    @abstractmethod
    def read_back_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the engine's weights, to confirm a load. Weights that it keeps in another form are left out."""

    @abstractmethod
    def _running(self) -> list[Rollout]: ...

    @abstractmethod
    def _advance(self, version: int) -> tuple[list[Rollout], int]:
        """Fill free seats and sample once. Returns the rollouts that got a token, and the count of prefilled tokens."""

    @abstractmethod
    def _retire(self) -> list[Rollout]:
        """Remove the finished rollouts from their seats, and return them."""

    @abstractmethod
    def _evict(self) -> list[Rollout]:
        """Remove all running rollouts from their seats, and return them."""

    @abstractmethod
    def _load(self, weights: Iterable[tuple[str, Tensor]]) -> None: ...

    @abstractmethod
    def _sleep(self) -> None: ...

    @abstractmethod
    def _wake(self) -> None: ...
