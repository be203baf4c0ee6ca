"""Keeps the KV states of finished turns, so that an episode's next turn computes only what was added since."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from sampler.rollout import Rollout


class Parked(NamedTuple):
    tokens: list[int]
    states: list[Tensor]


class ParkedPrefixes:
    """An engine isn't told when an episode ends, so the oldest states are dropped whenever room is needed."""

    def __init__(self) -> None:
        self.tokens = 0
        self._parked: dict[Hashable, Parked] = {}

    def put(self, turn: Rollout, states: list[Tensor]) -> None:
        """`states` cover every token but the last, which was drawn and never fed to the model."""
        self._pop(_key(turn))
        self._parked[_key(turn)] = parked = Parked(turn.context[:-1], states)
        self.tokens += len(parked.tokens)

    def take(self, turn: Rollout) -> list[Tensor] | None:
        """Return the states of the start of this turn's context, if its episode left them here."""
        parked = self._pop(_key(turn))
        context = turn.context
        continues = parked and len(parked.tokens) < len(context) and context[: len(parked.tokens)] == parked.tokens
        return parked.states if parked and continues else None

    def trim(self, most_tokens: int) -> None:
        while self._parked and self.tokens > most_tokens:
            self._pop(next(iter(self._parked)))

    def _pop(self, key: Hashable) -> Parked | None:
        if parked := self._parked.pop(key, None):
            self.tokens -= len(parked.tokens)
        return parked


def _key(turn: Rollout) -> Hashable:
    return turn.prefix_tag, turn.group_id, turn.index
