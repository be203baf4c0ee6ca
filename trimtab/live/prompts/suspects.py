"""Finds a prompt that crashes whichever worker takes it, so that the run can go on without it."""

from collections import Counter
from collections.abc import Callable, Iterable

LOSSES_TO_SUSPECT = 2
LOSSES_TO_LEAVE_OUT = 4


class Suspects:
    """Counts, for each row, the workers that died with it since it was last trained on. Checkpoints keep the counts.

    A crash takes many innocent prompts with it. So rows that were lost twice are suspects, and `PromptOrder` lets only
    one suspect out at a time. One that is lost twice more is left out for the rest of the run. That takes a
    `cluster.max_recoveries` of at least 4, and a run that is about to end may not reach every suspect. Prompts that
    don't fit in the trainer's memory are left out too.
    """

    def __init__(self, left_out: Iterable[int], say: Callable[[str], None], losses: Iterable[int] = ()) -> None:
        self.left_out = set(left_out)
        self._losses = Counter(losses)
        self.say = say

    def __contains__(self, row: int) -> bool:
        return self._losses[row] >= LOSSES_TO_SUSPECT

    @property
    def losses(self) -> tuple[int, ...]:
        return tuple(self._losses.elements())

    def lost(self, rows: Iterable[int]) -> None:
        for row in set(rows):
            self._losses[row] += 1
            if self._losses[row] == LOSSES_TO_LEAVE_OUT:
                self.leave_out(row, f"a worker died {LOSSES_TO_LEAVE_OUT} times while it had that prompt")

    def trained(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._losses.pop(row, None)

    def leave_out(self, row: int, cause: str) -> None:
        if row not in self.left_out:
            self.left_out.add(row)
            self.say(f"warning: row {row} is left out for the rest of the run, because {cause}")
