"""Finds the final answer in a response, or in a worked solution."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from trimtab.data.reply_text import END_THINK, THINK

BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)")
BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace matches too, so that it isn't counted
ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S.*)")
HEADING = re.compile(r"\W*(\d+[.):]\W+)?(?<!\\)[^\W\d]{2}")
"""Markdown also uses `####`, for headings such as "Step 1" or "2. Simplify"."""
ANSWER_LINE = re.compile(
    r"(?:^[ \t*#>]*|(?<=[.!] )\**)(?:final )?answer(?:\*\*)?:(?:\*\*)?\s*(\S.*)", re.IGNORECASE | re.MULTILINE
)
SENTENCE = re.compile(r"(?<![\\\w{])[^\W\d]{2,},? +[^\W\d]")
WORDS = re.compile(r"(?<![\\\w{])[^\W\d]{3}|^[^\W\d]{2}")
"""A bare value has none, but for LaTeX's commands and a short unit such as cm."""
NUMBER = re.compile(r"(?:(?<!\w)-\$?)?\.?\d+(?:[.,/]\d+)*%?")
FORMULA = re.compile(r"\\[A-Za-z]|[\^√π]|\d[A-Za-z]\b")
LIST_JOINT = re.compile(r"[\s$]*(?:\\\))?\s*(?:,|,? ?and)\s*(?:\\\()?[\s$]*")
MOST_NESTED_MARKS = 3
"""A tag may hold a box. A model that repeats one mark a thousand times must not overflow the stack."""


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


def marked_answers(text: str, depth: int = 0) -> list[str]:
    """Returns the content of the last box, `<answer>` tag, `####` line or `Answer:` line, or nothing if it has none.

    If the last box ends a list of boxes, the whole list is returned too, as a second reading.
    """
    boxes = list(_boxes(text))
    tags = [Span(*tag.span(), tag[1]) for tag in ANSWER_TAG.finditer(text)]
    marks = [mark for mark in (*boxes, *tags, *_hash_lines(text)) if mark.text.strip()]
    end = len(text.rstrip())
    first_end = min((mark.end for mark in marks), default=end)
    lines = _answer_lines(text, only_bare=bool(marks))
    # An `Answer:` that no other mark precedes, and that more lines follow, only heads the working.
    marks += [line for line in lines if line.end >= first_end and not _overlaps(line, marks)]
    if not marks:
        return []
    last = max(marks, key=lambda mark: mark.end)
    if last not in boxes:
        inner = marked_answers(last.text, depth + 1) if depth < MOST_NESTED_MARKS else []
        return inner or [last.text.strip()]
    listed = [last]
    for box in reversed(boxes[: boxes.index(last)]):
        if not LIST_JOINT.fullmatch(text, box.end, listed[0].start):
            break
        listed.insert(0, box)
    return [last.text, ", ".join(box.text for box in listed)] if listed[1:] else [last.text]


def _boxes(text: str) -> Iterator[Span]:
    """Yields the boxes that are closed, in the order in which they close."""
    starts = {box.end(): box.start() for box in BOX.finditer(text)}
    if not starts:
        return
    opened: list[int] = []
    for brace in BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.start())
        elif brace[0] == "}" and opened:
            opening = opened.pop()
            if opening in starts:
                yield Span(starts[opening], brace.end(), text[opening + 1 : brace.start()])


def _answer_lines(text: str, only_bare: bool) -> Iterator[Span]:
    """Yields the lines that state a value. A sentence does so only if it has one number and no formula.

    Reading words is a guess, which must not overrule a box. `only_bare` leaves out the lines that have any.
    """
    for line in ANSWER_LINE.finditer(text):
        value = line[1].replace("**", "").replace("\N{MINUS SIGN}", "-").strip()
        if only_bare and (WORDS.search(value) or SENTENCE.search(value)):
            continue
        numbers = NUMBER.findall(value)
        if not SENTENCE.search(value):
            if re.search(r"\w", value):
                yield Span(*line.span(), value)
        elif len(numbers) == 1 and not FORMULA.search(value):
            yield Span(*line.span(), numbers[0])


def _overlaps(line: Span, marks: list[Span]) -> bool:
    return any(mark.start < line.end and line.start < mark.end for mark in marks)


def _hash_lines(text: str) -> Iterator[Span]:
    end = len(text.rstrip())
    for line in HASHES.finditer(text):
        if line.end() >= end or not HEADING.match(line[1]):
            yield Span(*line.span(), line[1])
