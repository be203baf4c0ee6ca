"""Remembers which prompts teach, and gives fewer turns to those whose rewards keep coming out equal.

A prompt's chance of a turn follows from the share of its recent groups whose rewards differed. It is never 0, so a
prompt that the model has become able to learn from, or has forgotten, is found again.

The prompts that are trained on are then no fair sample of the data. So for each turn that is skipped, the run counts a
stand-in: the reward that a prompt with the same latest reward has lately earned, when it had the luck to get a turn.
"""

import random
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

KEPT = 0.7
"""Each group counts this much of the one after it."""
PRIOR_USEFUL = 0.3
PRIOR_GROUPS = 0.5
"""A prompt starts with this many imagined groups, of which `PRIOR_USEFUL` were useful."""
SURE_SHARE = 0.65
"""A prompt with this share of useful groups gets every turn. Below it, the chance falls with the square."""
LEAST_CHANCE = 0.05
RETURNS_KEPT = 128


class Record(NamedTuple):
    row: int
    groups: float
    useful: float
    """How many of the groups had rewards that differed. Older groups count less in both."""
    reward: float | None
    """The mean reward of the latest group."""

    @classmethod
    def after_equal_groups(cls, row: int, count: int, reward: float | None) -> "Record":
        return cls(row, (1 - KEPT**count) / (1 - KEPT), 0.0, reward)

    @property
    def chance(self) -> float:
        share = (self.useful + PRIOR_USEFUL) / (self.groups + PRIOR_GROUPS)
        return min(max((share / SURE_SHARE) ** 2, LEAST_CHANCE), 1.0)


PlainRecord = tuple[int, float, float, float | None]
"""A checkpoint has a `Record` for every row, so it stores them without the names."""


class Return(NamedTuple):
    """A turn that might have been skipped."""

    earlier_reward: float | None
    reward: float
    skipped_turns: float
    """How many turns of such prompts are skipped for each that is taken."""


class PromptHistory:
    def __init__(self, seed: int, records: Iterable[PlainRecord] = (), returns: Iterable[Return] = ()) -> None:
        self._random = random.Random(seed)
        self._stand_in_random = random.Random(seed + 1)
        self._records = {record[0]: Record(*record) for record in records}
        self._returns = deque(returns, maxlen=RETURNS_KEPT)

    @property
    def records(self) -> tuple[Record, ...]:
        return tuple(self._records.values())

    @property
    def returns(self) -> tuple[Return, ...]:
        return tuple(self._returns)

    def add(self, row: int, is_equal: bool, reward: float) -> None:
        """Remember a group that has been trained on."""
        before = self._records.get(row) or Record(row, 0.0, 0.0, None)
        if before.groups and before.chance < 1:
            self._returns.append(Return(before.reward, reward, 1 / before.chance - 1))
        self._records[row] = Record(row, KEPT * before.groups + 1, KEPT * before.useful + (not is_equal), reward)

    def skips(self, row: int) -> bool:
        """Draw whether to skip this turn of the row. A row with no history always gets its turn."""
        return row in self._records and self._random.random() >= self._records[row].chance

    def stand_ins(self, skipped_rows: Iterable[int]) -> list[float]:
        """Draw a reward for each skipped turn. Its prompt's own latest reward has the weight of one such turn."""
        rewards = []
        for row in skipped_rows:
            latest = self._records[row].reward
            if latest is not None:
                alike = [
                    Return(latest, latest, 1.0),
                    *(each for each in self._returns if each.earlier_reward == latest),
                ]
                [drawn] = self._stand_in_random.choices(alike, [each.skipped_turns for each in alike])
                rewards.append(drawn.reward)
        return rewards
