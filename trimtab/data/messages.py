"""Checks and normalizes a prompt, which is text, or a list of chat messages for the assistant to answer."""

import json
from typing import Any

from trimtab.data.columns import find_column, is_null, parsed_cell
from trimtab.data.media import MEDIA_COLUMNS
from trimtab.data.size_limits import MIB

ROLES = ("user", "system", "assistant", "tool", "developer")
TURN_BYTES = 32
"""Bytes added to each message's size, to allow for the tokens that a chat template puts around it."""

Prompt = str | list[dict[str, Any]]
Kind = tuple[object, ...]


class BadPrompt(Exception):
    pass


def as_prompt(value: Any, prefill: bool = False, optional: bool = False) -> Prompt:
    """With `prefill`, the last message may be the assistant's, which the model is to continue.

    With `optional`, an environment may give the text, so a blank cell is an empty message from the user, as in TRL.
    """
    if optional and _is_empty(value):
        return [{"role": "user", "content": ""}]
    if isinstance(value, str) and value.strip():
        messages = _parse_messages(value) if value.startswith("[") else None
        if not messages:
            return value
        value = messages
    if not _is_conversation(value):
        raise BadPrompt(f"has {value!r:.60}, but a prompt is text, or a list of messages with a role and content")
    turns = [
        turn if len(turn) == 2 and turn["role"] in ROLES and type(turn.get("content")) is str else _tidy(turn)
        for turn in value
    ]
    if turns[-1]["role"] == "assistant" and not prefill:
        raise BadPrompt(
            "ends with the assistant's answer; remove that turn, or, if the model is to continue it, call the column "
            "'prompt'"
        )
    if not optional and not turns[-1]["content"] and not any(turn["content"] for turn in turns):
        raise BadPrompt("has only empty messages")
    return turns


def as_messages(value: Any) -> list[dict[str, Any]]:
    """Returns the messages in a cell, whoever has the last turn, or nothing if the cell holds something else."""
    try:
        prompt = as_prompt(value, prefill=True)
    except BadPrompt:
        return []
    return [] if isinstance(prompt, str) else prompt


def problem_text(prompt: Prompt) -> str:
    """Returns what a prompt asks, which is the same as text or as a message, and under any system prompt."""
    if isinstance(prompt, str):
        return prompt.strip()
    texts = [_text_of(turn["content"]).strip() for turn in prompt if turn["role"] not in ("system", "developer")]
    return "\n".join(texts) or _text_of(prompt[0]["content"])


def without_padding(prompt: Prompt) -> Prompt:
    """Undoes Arrow's nulls. It gives each call one for every argument of any other call, and for absent content."""
    if isinstance(prompt, str):
        return prompt
    return [without_nulls(turn | {"content": turn["content"] or ""}) for turn in prompt]


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def kind_of(prompt: Prompt) -> Kind:
    """Returns a prompt's roles and content types. The chat template is tried on one prompt of each such kind."""
    return () if isinstance(prompt, str) else tuple([(turn["role"], type(turn["content"])) for turn in prompt])


def canonical(prompt: Prompt) -> bytes:
    """Encodes a prompt in the same way for every file format. The length is an upper bound on its number of tokens."""
    try:
        text = prompt if isinstance(prompt, str) else "".join(map(_turn_text, prompt))
        return text.encode()
    except UnicodeEncodeError as error:
        found = error.object[error.start]
        raise BadPrompt(f"has {found!r}, half of a character (a lone surrogate); remove it") from None


def _turn_text(turn: dict[str, Any]) -> str:
    if len(turn) == 2 and isinstance(turn["content"], str):
        return turn["role"].ljust(TURN_BYTES, "\0") + turn["content"]
    return json.dumps(turn, sort_keys=True, ensure_ascii=False, default=str)


def _text_of(content: str | list[dict[str, Any]] | None) -> str:
    return "".join(part["text"] for part in content) if isinstance(content, list) else content or ""


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    for turn in value:
        if not (isinstance(turn, dict) and isinstance(turn.get("role"), str)):
            return False
        if "content" not in turn and not turn.get("tool_calls"):
            return False
    return bool(value)


def _tidy(turn: dict[str, Any]) -> dict[str, Any]:
    """Normalizes a message's role, checks its content, and drops its null fields.

    Many chat templates silently skip a message from `User`, and treat Parquet's null `tool_calls` as a call.
    """
    role = find_column(ROLES, [turn["role"]]) or turn["role"]
    content = turn.get("content", "")  # a turn that calls tools may have none
    if media := [key for key in turn if key in MEDIA_COLUMNS and turn[key]]:
        raise BadPrompt(f"has a message with {media[0]!r}, and Trimtab trains on text alone")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadPrompt("has a message with an image or another part that isn't text, which Trimtab can't train on")
    elif not isinstance(content, str) and not (content is None and role == "assistant"):
        raise BadPrompt(f"has a message whose content is {content!r:.60}, not text")
    return {key: value for key, value in turn.items() if value is not None} | {"role": role, "content": content}


def _parse_messages(text: str) -> Any:
    """Parses messages that a CSV cell gives as JSON or as a Python literal. Returns None for any other text."""
    if "role" not in text or "content" not in text:
        return None
    value = parsed_cell(text, allow_python=len(text) < MIB)
    return value if _is_conversation(value) else None


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_null(value) or value == []
