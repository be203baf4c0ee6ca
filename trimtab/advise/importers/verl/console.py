"""Gathers verl's console records, `step:N - key:value - ...`, from lines that may have been wrapped."""

import re
from collections.abc import Iterator

from trimtab.advise.fields import LARGEST, VALUE, Values

START = re.compile(r"(?<![\w/])step:\s?\d{1,12}(?=\s+-\s|\s*-?$)")
FIELD = re.compile(rf"(?<!\S)-\s+([^\s:]+):\s?{VALUE}")
FIELDS_SO_FAR = re.compile(rf"(?:-\s+[^\s:]+:\s?{VALUE}\s+)*+(?:-\s*(?:[^\s:]+(?::\s?[\w.()+-]*)?)?)?")
"""Whole fields, and then the beginning of one more."""
LINE_PREFIX = re.compile(r"^(?:\d{4}-\d\d-\d\d[T ][\d:.,]+Z? )?(?:\(\S+ pid=\d+[^)]*\) )?")
TIMER_FIELD = re.compile(r"(?:^|\s-\s+)timing(?:_s|\(s\))?/\S+:\S")
WIDEST_TERMINAL = 500
COLOUR_CHARACTERS = 20
"""A program that wraps text may count the colour codes in a record's first line, which are gone by now."""

Record = tuple[int, Values]


class Records:
    def __init__(self) -> None:
        self._text = ""
        """The latest record, as far as it has been read."""
        self._previous = ""
        """The line before this one."""
        self._width = 0
        """The length of the record's first line, which is the terminal's width if the record was wrapped."""
        self.strays = 0
        """The number of lines that have timers but belong to no record."""

    def feed(self, line: str) -> Iterator[Record]:
        """Yields the records that this line shows to have ended."""
        more = self._continuation(line) if self._text else None
        if more is not None:
            self._text += more
        else:
            yield from self.unfinished()
            self._text = ""
            yield from self._start(line)
        self._previous = line

    def unfinished(self) -> Iterator[Record]:
        """Yields the latest record, if the next line may still continue it."""
        if self._text:
            yield _parsed(self._text)

    def _start(self, line: str) -> Iterator[Record]:
        self._width = len(line)
        if "step:" not in line and "step:" in self._previous[-5:] + line[:4]:  # the wrap fell inside this word
            line = self._previous[-6:] + line
            self._width = len(self._previous)
        starts = [match.start() for match in START.finditer(line)] if "step:" in line else []
        if not starts and "timing" in line and TIMER_FIELD.search(line):
            self.strays += 1
        # A restart may have written its first step straight after a cut one.
        for start, end in zip(starts, [*starts[1:], len(line)], strict=False):
            yield from self.unfinished()
            self._text = "- " + line[start:end]

    def _continuation(self, line: str) -> str | None:
        """The text that a line adds to the latest record, or None if it is no part of it."""
        last_field = self._text[self._text.rfind(" - ") + 1 :]
        bare = LINE_PREFIX.sub("", line).lstrip()
        if bare.startswith("- ") or bare == "-":
            more = " " + bare
        elif last_field.rstrip().endswith(" -") or last_field.rstrip() == "-":
            if START.match(bare):
                return None
            more = " " + bare
        elif self._was_wrapped(line):
            more = line
        else:
            return None
        return more if FIELDS_SO_FAR.fullmatch(last_field + more) else None

    def _was_wrapped(self, line: str) -> bool:
        """A key or a number goes on only after a full line. Otherwise any line's first digits would extend a number."""
        full = self._width <= len(self._previous) <= WIDEST_TERMINAL
        return full and len(line) <= len(self._previous) + COLOUR_CHARACTERS


def _parsed(text: str) -> Record:
    (_, step), *fields = FIELD.findall(text)
    return int(min(float(step), LARGEST)), {key: float(value) for key, value in fields}
