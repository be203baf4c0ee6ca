"""The built-in rewards."""

import ast
import contextlib
import re
from functools import lru_cache
from typing import Any

from trimtab.rewards.final_answer import after_thinking, marked_answers
from trimtab.rewards.math_values import Parsed, equal, read_answer, read_statement

LIST_OF_TEXTS = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL)


def math(response: str, answer: Any, prompt_text: str = "") -> float:
    """Returns 1 if the response's final answer is mathematically equal to the expected one, and otherwise 0.

    `prompt_text` shows whether the prompt has opened a `<think>` block, which the response must then close.
    """
    expected = _expected(str(answer))
    if isinstance(answer, list):  # the numbers [2, 5] may be an interval, or two roots
        expected = [*expected, *_expected(str([str(item) for item in answer]))]
    if (reply := after_thinking(response, prompt_text)) is None:
        return 0.0
    given = [read_answer(text) for text in marked_answers(reply)] or [read_statement(reply)]
    return float(any(equal(wanted, found) for wanted in expected for found in given))


@lru_cache(maxsize=1024)
def _expected(answer: str) -> list[Parsed]:
    """Returns each right reading of an answer cell."""
    texts = [(marked_answers(item) or [item])[-1] for item in _items(answer.strip())]
    if not (values := [read_answer(text) for text in texts if text.strip()]) or not all(values):
        raise ValueError(f"the math reward can't read the answer {answer!r:.200}")
    if not all(equal(values[0], other) for other in values[1:]):  # the items are parts of one answer
        return [read_answer(", ".join(text.strip().strip("$") for text in texts))]
    return values


def _items(answer: str) -> list[str]:
    """Splits a list of texts, whether the file gave it as a list or, as a CSV file must, as its text."""
    if LIST_OF_TEXTS.fullmatch(answer):
        with contextlib.suppress(ValueError, SyntaxError):
            return [str(item) for item in ast.literal_eval(answer)]
    return [answer]
