"""The built-in rewards."""

import ast
import contextlib
import re
from functools import lru_cache
from typing import Any

from trimtab.episodes.rewards.final_answer import after_thinking, marked_answers
from trimtab.episodes.rewards.math_values import Parsed, equal, read_answer, read_statement

LIST_OF_TEXTS = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL)

DICT_AS_TEXT = re.compile(r"""\{\s*(['"])\w+\1\s*:.*\}""", re.DOTALL)
WORD = re.compile(r"(?<![\\\w])[^\W\d]{3}|[\u3040-\u9fff]")
WORD_OR_NUMBER = re.compile(r"(?:(?<!\w)-\$?(?=\d))?\w+")
ARTICLES = {"a", "an", "the"}


def math(response: str, answer: Any, prompt_text: str = "") -> float:
    """Returns 1 if the response's final answer is mathematically equal to the expected one, and otherwise 0.

    `prompt_text` shows whether the prompt has opened a `<think>` block, which the response must then close.
    """
    answers, phrases = _accepted(answer)
    expected = [value for each in answers for value in _readings(each)]
    reply = after_thinking(response, prompt_text)
    if reply is None:
        return 0.0
    marked = marked_answers(reply)
    if phrases and any(_words(text) in phrases for text in marked or [reply]):
        return 1.0
    given = [read_answer(text) for text in marked] or [read_statement(reply)]
    return float(any(equal(wanted, found) for wanted in expected for found in given))


def _accepted(answer: Any) -> tuple[list[Any], set[str]]:
    """Returns the mathematical answers and the phrases, any one of which is right. Only a dict can give several.

    A dict with one field gives that field's value. With Search-R1's `{"target": [...]}`, any one item is right.
    """
    if isinstance(answer, str) and DICT_AS_TEXT.fullmatch(answer.strip()):
        with contextlib.suppress(ValueError, SyntaxError):
            answer = ast.literal_eval(answer.strip())
    if not isinstance(answer, dict):
        return [answer], set()
    filled = {key: value for key, value in answer.items() if value not in (None, [])}
    if len(filled) != 1:
        raise ValueError(
            f"the math reward can't tell what the answer {answer!r:.200} asks for; name one of its fields in "
            "data.answer_column, or give a reward.function of your own"
        )
    ((key, value),) = filled.items()
    if key != "target":
        return [value], set()
    answers = value if isinstance(value, list) else [value]  # Search-R1 lists an answer's names
    phrases = [each for each in answers if isinstance(each, str) and WORD.search(each) and "\\" not in each]
    return [each for each in answers if each not in phrases], set(map(_words, phrases))


def _words(text: str) -> str:
    """Phrases are compared without case, punctuation or articles. A number keeps its minus."""
    words = WORD_OR_NUMBER.findall(text.replace("\\text", "").replace("\N{MINUS SIGN}", "-").casefold())
    return " ".join([word for word in words if word not in ARTICLES] or words)


def _readings(answer: Any) -> list[Parsed]:
    if isinstance(answer, list):  # the numbers [2, 5] may be an interval, or two roots
        return [*_expected(str(answer)), *_expected(str([str(item) for item in answer]))]
    return _expected(str(answer))


@lru_cache(maxsize=1024)
def _expected(answer: str) -> list[Parsed]:
    """Returns each right reading of an answer cell.

    A list of equal values gives several forms of one answer. A list of different values gives its parts, and the
    response must have them all.
    """
    texts = [(marked_answers(item) or [item])[-1] for item in _items(answer.strip())]
    values = [read_answer(text) for text in texts if text.strip()]
    if not values or not all(values):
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
