"""Two rules for how many groups may be outstanding, which means admitted and not yet trained."""

SMOOTHING = 0.3


class Window:
    """Admits enough groups to keep the trainer busy, and no more.

    By Little's law, a trainer that takes one group every `t` seconds needs `w / t` groups in flight when a group
    takes `w` seconds to make. One batch more is then ready when a step starts. Spare samplers make `w` shorter,
    not the queue longer, so they can't push the lag up to the limit.
    """

    def __init__(self) -> None:
        self._making_s = self._made = self._training_s = self._trained = 0.0
        self._in_flight: float | None = None

    def size(self, batch_groups: int) -> int:
        """The size includes the batch in training. Room thus opens as a step ends, when the weights are newest."""
        return 2 * batch_groups + (batch_groups if self._in_flight is None else round(self._in_flight))

    def group_made(self, seconds: float) -> None:
        self._making_s += seconds
        self._made += 1

    def step_taken(self, groups: int, seconds: float) -> None:
        self._training_s += seconds
        self._trained += groups
        if self._training_s > 0 and self._made:
            self._in_flight = (self._making_s / self._made) / (self._training_s / self._trained)
        kept = 1 - SMOOTHING
        self._making_s *= kept
        self._made *= kept
        self._training_s *= kept
        self._trained *= kept


class Pool:
    """Admits several batches of prompts at once and trains them as they finish: SortedRL's length-aware batches.

    No new pool is loaded until this one is used up, so long prompts can't starve.
    """

    def __init__(self) -> None:
        self.left = 0

    def room(self, size: int, outstanding: int) -> int:
        if not self.left and not outstanding:
            self.left = size
        return self.left
