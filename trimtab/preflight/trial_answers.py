"""Reads from a row's expected answer the texts that a right response might give."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

MOST_TEXTS = 4
"""Each costs a group's worth of calls, which may go to a paid judge."""
ANSWER_KEYS = ("target", "answer", "ground_truth", "solution", "gold", "label", "expected")


def answer_texts(answer: Any) -> list[str]:
    """The likeliest come first. A list may hold an answer's parts or aliases, and a dict may be the answer."""
    texts = list(dict.fromkeys(_texts(_parsed(answer))))[: MOST_TEXTS - 1]
    whole = json.dumps(answer, default=str) if isinstance(answer, dict) else str(answer)
    return list(dict.fromkeys([*texts, whole]))


def spells_out_a_response(answer: Any) -> bool:
    """Whether a sound reward should pay for one of those texts.

    It need not if the answer is the data for a check, such as a program's test cases or a puzzle's numbers.
    """
    answer = _parsed(answer)
    if isinstance(answer, list):
        return not any(isinstance(item, dict) for item in answer)
    if not isinstance(answer, dict):
        return True
    entries = {key: value for key, value in answer.items() if value is not None}  # Parquet adds other rows' keys
    named = [value for key, value in entries.items() if _names_an_answer(key)]
    if len(entries) == 1:
        return all(_is_text(value) or isinstance(value, int | float) for value in entries.values())
    return any(map(_is_text, named))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key in sorted(value, key=_names_an_answer, reverse=True):
            yield from _texts(value[key])
    elif isinstance(value, list):
        yield ", ".join(map(str, value))
        yield from _texts(value[0] if value else None)
    elif value is not None:
        yield str(value)


def _parsed(answer: Any) -> Any:
    """A CSV file, and many of verl's, can hold a dict only as its JSON."""
    if isinstance(answer, str) and answer.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(answer)
    return answer


def _names_an_answer(key: object) -> bool:
    return any(word in str(key).lower() for word in ANSWER_KEYS)


def _is_text(value: Any) -> bool:
    return all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
