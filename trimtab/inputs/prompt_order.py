"""Chooses the next prompt, epoch after epoch. Each prompt that is taken is trained once, or counted as given up."""

from collections import Counter, deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from trimtab.errors import RunError
from trimtab.inputs.prompts import Prompts
from trimtab.inputs.suspects import Suspects

TRIES = 3
"""A prompt whose reward fails this often in a row is left out until the next epoch."""
ROWS_AHEAD = 256
"""This many rows are tokenized ahead on a thread. One at a time, they take a third of a large run's driver."""


@dataclass(frozen=True)
class Position:
    taken: int = 0
    """How many rows have been drawn, over all epochs."""
    owed: tuple[int, ...] = ()
    """The drawn rows that are neither trained nor given up yet."""
    given_up: int = 0
    left_out: tuple[int, ...] = ()
    """The rows that are skipped in every epoch, because they crash a worker."""
    losses: tuple[int, ...] = ()
    """A row is listed once for each worker that has died with it since it was last trained on."""


class PromptOrder:
    def __init__(self, prompts: Prompts, seed: int, shuffle: bool, position: Position, suspects: Suspects) -> None:
        self.dataset, self.given_up = prompts.dataset, position.given_up
        self._prompts, self._rows, self._seed, self._shuffle = prompts, len(prompts.dataset), seed, shuffle
        self._taken, self._again = position.taken, deque(position.owed)
        self.suspects, self._on_trial = suspects, set[int]()
        self._waiting_for_trial: deque[int] = deque()
        self._failures: Counter[int] = Counter()
        self._epoch, self._order = -1, np.zeros(0, dtype=np.int64)
        self._tokenizing = ThreadPoolExecutor(1, "tokenizing")

    @property
    def epochs(self) -> float:
        return self._taken / self._rows

    def take(self) -> tuple[int, list[int]]:
        """Return the next row that fits, and its tokens."""
        last_draw = self._taken + 3 * self._rows
        while self._taken < last_draw:
            if (row := self._next()) in self.suspects.left_out:
                self.given_up += 1
            elif row in self.suspects and self._on_trial and len(self._waiting_for_trial) < self._rows:
                self._waiting_for_trial.append(row)
            elif tokens := self._prompts.fitting(row):
                if row in self.suspects:
                    self._on_trial.add(row)
                return row, tokens
        raise RunError("every prompt has been left out, so there is nothing to train on")

    def again(self, row: int) -> None:
        self._on_trial.discard(row)
        self._again.append(row)

    def trained(self, rows: list[int]) -> None:
        self._on_trial.difference_update(rows)
        self.suspects.trained(rows)

    def scored(self, row: int) -> None:
        self._failures.pop(row, None)

    def failed(self, row: int) -> int:
        """Note that the reward failed on this row, and return how many times running it has."""
        self._failures[row] = tries = self._failures[row] + 1
        if tries < TRIES:
            self.again(row)
        else:
            del self._failures[row]
            self._on_trial.discard(row)
            self.given_up += 1
        return tries

    def position(self, outstanding: Iterable[int]) -> Position:
        owed = (*outstanding, *self._again, *self._waiting_for_trial)
        return Position(self._taken, owed, self.given_up, tuple(sorted(self.suspects.left_out)), self.suspects.losses)

    def _next(self) -> int:
        if self._waiting_for_trial and not self._on_trial:
            return self._waiting_for_trial.popleft()
        return self._again.popleft() if self._again else self._draw()

    def _draw(self) -> int:
        epoch, index = divmod(self._taken, self._rows)
        self._taken += 1
        if epoch != self._epoch:
            rng, rows = np.random.default_rng([self._seed, epoch]), self._rows
            self._epoch, self._order = epoch, rng.permutation(rows) if self._shuffle else np.arange(rows)
        if index % ROWS_AHEAD == 0:
            coming = self._order[index + ROWS_AHEAD : index + 2 * ROWS_AHEAD].tolist()
            self._tokenizing.submit(self._prompts.prepare, coming)
        return int(self._order[index])
