"""Tracks which slots train, and which engines are awake.

The trainers are always the lowest-numbered slots. Role moves, lending and lost slots all work alike: they change
which engines should be up, and the coordinator wakes and releases engines until that is so.
"""

from typing import Literal

EngineState = Literal["waking", "awake", "releasing"]


class Roles:
    def __init__(self, slots: int, trainers: int) -> None:
        self.slots = slots
        self.trainers = trainers
        self.next_trainers: int | None = None
        """The split that the move in progress leads to. The trainer keeps stepping until its new slots are free."""
        self.lent = False
        self.engines: dict[int, EngineState] = {}
        """The state of each slot's engine. One that isn't listed is asleep."""
        self.moves = 0

    @property
    def colocated(self) -> bool:
        return self.trainers >= self.slots

    @property
    def moving(self) -> bool:
        arriving = (state == "waking" for slot, state in self.engines.items() if slot >= self.trainers)
        return self.next_trainers is not None or any(arriving)

    def should_sample(self, slot: int) -> bool:
        if slot >= self.slots:
            return False
        return self.lent if slot < self.trainers else slot >= (self.next_trainers or 0)

    def free(self, count: int) -> bool:
        """Whether the first `count` slots have no engine up."""
        return min(self.engines, default=count) >= count

    def trainer_resized(self) -> None:
        assert self.next_trainers is not None
        self.trainers = self.next_trainers
        self.next_trainers = None
        self.moves += 1
