"""Several datasets as one, whose rows are numbered through all of them in order."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate, chain
from typing import Any

from trimtab.data.columns import Row
from trimtab.data.dataset import Dataset
from trimtab.data.messages import Prompt


class Mix(Dataset):
    """Each part keeps its own columns. The attributes that name columns are those of the first part."""

    def __init__(self, parts: Mapping[str, Dataset]) -> None:
        self._named = dict(parts)
        self._parts = list(parts.values())
        self._starts = list(accumulate(map(len, self._parts), initial=0))
        first = self._parts[0]
        placed = list(zip(self._starts, self._parts, strict=False))
        self.source = " and ".join(each.source for each in self._parts)
        self.format = None
        self._fields = first._fields
        self.prompt_column = first.prompt_column
        self.answer_column = first.answer_column
        self.prompt_bytes = array("I", chain.from_iterable(each.prompt_bytes for each in self._parts))
        self.problem_hashes = array("q", chain.from_iterable(each.problem_hashes for each in self._parts))
        self.unanswered = array("q", (start + row for start, each in placed for row in each.unanswered))
        self.examples = {kind: start + row for start, each in placed for kind, row in each.examples.items()}
        self._names = {name: None for each in self._parts for name in each.row(0)}

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def parts(self) -> dict[str, tuple[Dataset, range]]:
        ends = zip(self._named.items(), self._starts, self._starts[1:], strict=False)
        return {name: (part, range(start, stop)) for (name, part), start, stop in ends}

    def locate(self, row: int) -> tuple[Dataset, int]:
        index = bisect_right(self._starts, row) - 1
        return self._parts[index], row - self._starts[index]

    def prompt(self, row: int) -> Prompt:
        return Dataset.prompt(*self.locate(row))

    def template_input(self, row: int) -> tuple[Prompt, dict[str, Any]]:
        return Dataset.template_input(*self.locate(row))

    def answer(self, row: int) -> Any:
        return Dataset.answer(*self.locate(row))

    def row(self, row: int) -> Row:
        """A column that only other parts have is None, which is how a TRL reward knows that a row isn't its own.

        Another part's answer column has this row's answer, or a reward that reads it would score against None.
        """
        columns = [part.answer_column for part in self._parts]
        answers = {name: self.answer(row) for name in columns if name and name in self._names}
        return self._names | answers | Dataset.row(*self.locate(row))

    def fingerprint(self) -> str:
        return hashlib.sha256("".join(part.fingerprint() for part in self._parts).encode()).hexdigest()[:16]
