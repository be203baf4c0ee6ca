"""A KV cache whose sequences join and leave between steps.

Each layer has a key buffer and a value buffer of shape [rows, heads, columns, dim]. Sequences are aligned at their
newest token, so a decode step writes one column in place. The model sees an ordinary left-padded batch, so its own
masks stay correct, including sliding windows.
"""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

SPARE_COLUMNS = 64
SPARE_ROWS = 8


class RollingCache:
    def __init__(self) -> None:
        self.lengths: list[int] = []
        self._buffers: list[Tensor] = []  # keys and values of layer 0, then of layer 1, ...
        self._end = 0  # the column after every sequence's newest token
        self.step_width = 0
        self._cache = Cache(layers=[])

    @property
    def width(self) -> int:
        return max(self.lengths, default=0)

    def reserve(self, states: list[Tensor], rows: int) -> None:
        """Make room for so many more rows that are no longer than these states, with at most one copy of the cache."""
        rows += len(self.lengths)
        tokens = states[0].shape[1]
        if not self._buffers:
            self._buffers = [state.new_zeros(0, state.shape[0], 0, state.shape[2]) for state in states]
            self._cache = Cache(layers=[_Layer(self, index) for index in range(len(states) // 2)])
        if rows > self._buffers[0].shape[0] or tokens > self._end:
            self._reallocate(rows, max(tokens, self.width))

    def add(self, states: list[Tensor], copies: int) -> None:
        """Append `copies` identical rows. `states` has one [heads, tokens, dim] tensor for each buffer."""
        self.reserve(states, copies)
        first = len(self.lengths)
        tokens = states[0].shape[1]
        for buffer, state in zip(self._buffers, states, strict=True):
            buffer[first : first + copies, :, self._end - tokens : self._end] = state
        self.lengths += [tokens] * copies

    def copy_of(self, row: int) -> list[Tensor]:
        """Return a row's states, in the form that `add` takes."""
        return [buffer[row, :, self._end - self.lengths[row] : self._end].clone() for buffer in self._buffers]

    def remove(self, row: int) -> None:
        """Drop a row. The last row takes its place."""
        tokens = self.lengths.pop()
        last = len(self.lengths)
        if row != last:
            self.lengths[row] = tokens
            columns = slice(self._end - tokens, self._end)
            for buffer in self._buffers:
                buffer[row, :, columns] = buffer[last, :, columns]

    def begin_step(self) -> Cache:
        """Return the cache to pass to the model for one decode step. Call `end_step` after the forward pass."""
        if self._end == self._buffers[0].shape[2]:
            self._reallocate(len(self.lengths), self.width)
        self.step_width = self.width
        return self._cache

    def end_step(self) -> None:
        self._end += 1
        self.lengths = [length + 1 for length in self.lengths]

    def take_back(self, rows: list[int]) -> None:
        """Forget the newest token of these rows. The rest of each moves up, to stay aligned with the others."""
        first = self._end - max(self.lengths[row] for row in rows)
        for buffer in self._buffers:
            buffer[rows, :, first + 1 : self._end] = buffer[rows, :, first : self._end - 1]
        for row in rows:
            self.lengths[row] -= 1

    def write(self, index: int, state: Tensor) -> Tensor:
        """Store the new token's state in one buffer, and return the part of that buffer that attention reads."""
        visible = self._buffers[index][: len(self.lengths), :, self._end - self.step_width : self._end + 1]
        visible[:, :, -1:] = state
        return visible

    def _reallocate(self, rows: int, end: int) -> None:
        used = len(self.lengths)
        width = self.width
        columns = end + min(end + 1, SPARE_COLUMNS)
        for index, old in enumerate(self._buffers):
            # Use zeros, because uninitialised memory may contain a NaN, which spoils attention even when masked.
            new = old.new_zeros(rows + SPARE_ROWS, old.shape[1], columns, old.shape[3])
            new[:used, :, end - width : end] = old[:used, :, self._end - width : self._end]
            self._buffers[index] = new
        self._end = end


class _Layer(DynamicLayer):
    def __init__(self, owner: RollingCache, index: int) -> None:
        super().__init__()
        self._owner = owner
        self._index = index
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._owner.write(2 * self._index, key_states), self._owner.write(2 * self._index + 1, value_states)

    def get_seq_length(self) -> int:
        return self._owner.step_width
