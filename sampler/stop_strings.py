"""Tells when a response has written a stop string. Both engines share it, so they stop at the same token."""

from collections.abc import Callable, Sequence
from functools import cache


class StopStrings:
    """The token that completes a stop string is kept whole, since the trainer needs the tokens as they were sampled."""

    def __init__(self, strings: Sequence[str], decode: Callable[[list[int]], str]) -> None:
        self._strings = strings
        self._decode = decode
        self._tail = 1 + max(len(string.encode()) for string in strings)  # a token has at least one byte
        self._endings = {string[-1] for string in strings}
        # A token that is decoded alone may lose a leading space, or be part of a character.
        self._unsure = any(ending == " " or not ending.isascii() for ending in self._endings)
        self._may_end = cache(lambda token: not self._endings.isdisjoint(decode([token])))

    def reached(self, tokens: Sequence[int]) -> bool:
        """Whether the newest token completes one. Most tokens can't, and for those nothing is decoded."""
        if not (self._unsure or self._may_end(tokens[-1])):
            return False
        text = self._decode(list(tokens[-self._tail :]))
        return any(string in text for string in self._strings)
