"""Finds the final answer in a response, or in a worked solution."""

import re
from collections.abc import Iterator
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"
BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)")
BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace matches too, so that it isn't counted
ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S.*)")
HEADING = re.compile(r"\W*(\d+[.):]\W+)?(?<!\\)[^\W\d]{2}")
"""Markdown also uses `####`, for headings such as "Step 1" or "2. Simplify"."""
LIST_JOINT = re.compile(r"[\s$]*(?:\\\))?\s*(?:,|,? ?and)\s*(?:\\\()?[\s$]*")


class Span(NamedTuple):
    start: int
    end: int
    text: str


def after_thinking(response: str, prompt: str = "") -> str | None:
    """Returns what follows the response's thinking, or None if it was cut off while thinking."""
    _, closed, rest = response.rpartition(END_THINK)
    before, opened, prefill = prompt.rpartition(THINK)  # in mid-line, with text after it, it is only an instruction
    opened_by_prompt = opened and END_THINK not in prefill and (not prefill.strip() or before.endswith("\n"))
    return None if THINK in rest or (opened_by_prompt and not closed) else rest


def marked_answers(text: str) -> list[str]:
    """Returns the content of the last box, `<answer>` tag or `####` line, or nothing if the text has none.

    If the last box ends a list of boxes, the whole list is returned too, as a second reading.
    """
    boxes = list(_boxes(text))
    tags = [Span(*tag.span(), tag[1]) for tag in ANSWER_TAG.finditer(text)]
    if not (marks := [mark for mark in (*boxes, *tags, *_hash_lines(text)) if mark.text.strip()]):
        return []
    last = max(marks, key=lambda mark: mark.end)
    if last not in boxes:
        return marked_answers(last.text) or [last.text.strip()]
    listed = [last]
    for box in reversed(boxes[: boxes.index(last)]):
        if not LIST_JOINT.fullmatch(text, box.end, listed[0].start):
            break
        listed.insert(0, box)
    return [last.text, ", ".join(box.text for box in listed)] if listed[1:] else [last.text]


def _boxes(text: str) -> Iterator[Span]:
    """Yields the boxes that are closed, in the order in which they close."""
    starts = {box.end(): box.start() for box in BOX.finditer(text)}
    opened: list[int] = []
    for brace in BRACE.finditer(text) if starts else ():
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened and (opening := opened.pop()) in starts:
            yield Span(starts[opening], brace.end(), text[opening + 1 : brace.start()])


def _hash_lines(text: str) -> Iterator[Span]:
    end = len(text.rstrip())
    for line in HASHES.finditer(text):
        if line.end() >= end or not HEADING.match(line[1]):
            yield Span(*line.span(), line[1])
