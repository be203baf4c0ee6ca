"""Chooses the next prompt, epoch after epoch. Each prompt that is taken is trained once, or counted as given up."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from trimtab.data.prompts import Prompts
from trimtab.errors import RunError
from trimtab.live.prompts.history import PlainRecord, PromptHistory, Return
from trimtab.live.prompts.suspects import Suspects

TRIES = 3
"""A prompt whose reward fails this often in a row is left out until the next epoch."""
ROWS_AHEAD = 256
"""This many rows are tokenized ahead on a thread. One at a time, they take a third of a large run's driver."""
NOTHING_LEFT = "every prompt has been left out, so there is nothing to train on"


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
    taken_by_part: tuple[int, ...] = ()
    """How `taken` divides among the datasets of a mix."""
    records: tuple[PlainRecord, ...] = ()
    returns: tuple[Return, ...] = ()
    """These two are the `PromptHistory`."""
    passed_over: int = 0
    """How often a row has been skipped for its history."""
    credits: tuple[float, ...] = ()
    """How many turns each dataset of a mix is behind its share."""


class Epochs:
    """Draws the rows of one dataset, each once an epoch."""

    def __init__(self, rows: range, seed: list[int], shuffle: bool, taken: int) -> None:
        self.taken = taken
        self.rows = rows
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order = np.zeros(0, dtype=np.int64)

    def draw(self) -> tuple[int, list[int]]:
        """Return the next row, and now and then the rows that will come after a while."""
        count = len(self.rows)
        epoch, index = divmod(self.taken, count)
        self.taken += 1
        if epoch != self._epoch:
            rng = np.random.default_rng([self._seed[0], epoch, *self._seed[1:]])
            self._epoch = epoch
            offsets = rng.permutation(count) if self._shuffle else np.arange(count)
            self._order = self.rows.start + offsets
        coming = self._order[index + ROWS_AHEAD : index + 2 * ROWS_AHEAD].tolist() if index % ROWS_AHEAD == 0 else []
        return int(self._order[index]), coming


class RoundRobin:
    """A smooth weighted round robin, so that every batch has nearly the shares that the weights ask for."""

    def __init__(self, weights: Sequence[float], credits: Sequence[float] = ()) -> None:
        self._shares = np.array(weights, dtype=float) / sum(weights)
        self._credits = np.array(credits) if len(credits) == len(weights) else np.zeros(len(weights))

    @property
    def credits(self) -> tuple[float, ...]:
        return tuple(self._credits.tolist())

    def next(self) -> int:
        if len(self._shares) == 1:
            return 0
        self._credits += self._shares
        index = int(np.where(self._shares > 0, self._credits, -np.inf).argmax())
        self._credits[index] -= 1
        return index

    def give_back(self, index: int) -> None:
        """Undo a turn that came to nothing."""
        if self._shares[index]:
            self._credits -= self._shares
            self._credits[index] += 1

    def retire(self, index: int) -> bool:
        """Share out this one's turns among the others. Return whether there are any others."""
        self._shares[index] = 0
        self._credits[:] = 0
        if remaining := self._shares.sum():
            self._shares /= remaining
        return bool(remaining)


class PromptOrder:
    def __init__(
        self,
        prompts: Prompts,
        seed: int,
        shuffle: bool,
        position: Position,
        suspects: Suspects,
        weights: Sequence[float] = (),
        skips_equal: bool = False,
    ) -> None:
        """`weights` gives each dataset of a mix its share of the usable rows drawn. By default all rows are alike.

        Each dataset goes through its own epochs.
        """
        self.dataset = prompts.dataset
        self.given_up = position.given_up
        self._prompts = prompts
        self._rows = len(prompts.dataset)
        self._taken = position.taken
        self._again = deque(position.owed)
        self.suspects = suspects
        self._on_trial = set[int]()
        self._waiting_for_trial: deque[int] = deque()
        self._failures: Counter[int] = Counter()
        ranges = [rows for _, rows in prompts.dataset.parts.values()]
        counts = position.taken_by_part or (position.taken, *[0] * len(ranges))
        self._parts = [Epochs(rows, [seed, i] if i else [seed], shuffle, counts[i]) for i, rows in enumerate(ranges)]
        self._turns = RoundRobin(weights or list(map(len, ranges)), position.credits)
        self._keeps_shares = len(weights) > 1
        self._history = PromptHistory(hash((seed, position.taken)), position.records, position.returns)
        self._skips_equal = skips_equal
        self.passed_over = position.passed_over
        self._skipped_rows: list[int] = []  # since a row was last taken
        self._skipped_before: dict[int, list[int]] = {}
        self._tokenizing = ThreadPoolExecutor(1, "tokenizing")

    @property
    def epochs(self) -> float:
        return self._taken / self._rows

    def take(self) -> tuple[int, list[int]]:
        """Return the next row that fits, and its tokens."""
        last_draw = self._taken - self.passed_over + 3 * self._rows
        while self._taken - self.passed_over < last_draw:
            row = self._next()
            if row in self.suspects.left_out:
                self.given_up += 1
            elif row in self.suspects and self._on_trial and len(self._waiting_for_trial) < self._rows:
                self._waiting_for_trial.append(row)
            elif tokens := self._prompts.fitting(row):
                if row in self.suspects:
                    self._on_trial.add(row)
                if self._skipped_rows:
                    self._skipped_before.setdefault(row, []).extend(self._skipped_rows)
                    self._skipped_rows = []
                return row, tokens
        raise RunError(NOTHING_LEFT)

    def again(self, row: int) -> None:
        self._on_trial.discard(row)
        self._again.append(row)

    def leave_out_as_too_long(self, row: int) -> None:
        self._on_trial.discard(row)
        self._prompts.too_long.add(row)
        if self._keeps_shares:
            self._turns.give_back(next(index for index, part in enumerate(self._parts) if row in part.rows))

    def trained(self, rows: list[int]) -> None:
        self._on_trial.difference_update(rows)
        self.suspects.trained(rows)

    def note(self, row: int, is_equal: bool, reward: float) -> list[float]:
        """Remember a trained group. Return a stand-in reward for each turn that was skipped just before its own."""
        stand_ins = self._history.stand_ins(self._skipped_before.pop(row, ()))
        if self._skips_equal:
            self._history.add(row, is_equal, reward)
        return stand_ins

    def scored(self, row: int) -> None:
        self._failures.pop(row, None)

    def failed(self, row: int) -> int:
        """Note that the reward failed on this row, and return how many times running it has."""
        self._failures[row] += 1
        tries = self._failures[row]
        if tries < TRIES:
            self.again(row)
        else:
            del self._failures[row]
            self._on_trial.discard(row)
            self.given_up += 1
        return tries

    def position(self, outstanding: Iterable[int]) -> Position:
        is_mix = len(self._parts) > 1
        return Position(
            taken=self._taken,
            owed=(*outstanding, *self._again, *self._waiting_for_trial),
            given_up=self.given_up,
            left_out=tuple(sorted(self.suspects.left_out)),
            losses=self.suspects.losses,
            taken_by_part=tuple(part.taken for part in self._parts) if is_mix else (),
            records=self._history.records,
            returns=self._history.returns,
            passed_over=self.passed_over,
            credits=self._turns.credits if is_mix else (),
        )

    def _next(self) -> int:
        if self._waiting_for_trial and not self._on_trial:
            return self._waiting_for_trial.popleft()
        return self._again.popleft() if self._again else self._draw()

    def _draw(self) -> int:
        while True:
            index = self._turns.next()
            row = self._usable_row(self._parts[index]) if self._keeps_shares else self._row_of(self._parts[index])
            if row is not None:
                return row
            if self._keeps_shares:
                self._retire(index)

    def _usable_row(self, part: Epochs) -> int | None:
        """Keep the turn until the dataset gives a row that can be trained on. Return None if it has no such row."""
        refused: set[int] = set()
        while len(refused) < len(part.rows):
            row = self._row_of(part)
            if row is None:
                continue
            if row in self.suspects.left_out:
                self.given_up += 1
            elif self._prompts.fitting(row):
                return row
            refused.add(row)
        return None

    def _row_of(self, part: Epochs) -> int | None:
        """Draw the dataset's next row. Return None if it is skipped for its history."""
        row, coming = part.draw()
        self._taken += 1
        if coming:
            self._tokenizing.submit(self._prompts.prepare, coming)
        if self._skips_equal and self._history.skips(row):
            self.passed_over += 1
            self._skipped_rows.append(row)
            return None
        return row

    def _retire(self, index: int) -> None:
        if not self._turns.retire(index):
            raise RunError(NOTHING_LEFT)
        name = list(self.dataset.parts)[index]
        self.suspects.say(f"warning: every prompt of {name} has been left out, so the mix goes on without it")
