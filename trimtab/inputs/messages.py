"""Checks and normalizes a prompt, which is text, or a list of chat messages for the assistant to answer."""

import ast
import json
from typing import Any

from trimtab.inputs.columns import find_column
from trimtab.inputs.limits import MIB

ROLES = ("user", "system", "assistant", "tool", "developer")
TURN_BYTES = 32
"""Bytes added to each message's size, to allow for the tokens that a chat template puts around it."""

Prompt = str | list[dict[str, Any]]
Kind = tuple[object, ...]


class BadPrompt(Exception):
    pass


def as_prompt(value: Any, prefill: bool = False) -> Prompt:
    """With `prefill`, the last message may be the assistant's, which the model is to continue."""
    if isinstance(value, str) and value.strip():
        if not (value.startswith("[") and (messages := _parse_messages(value))):
            return value
        value = messages
    if not _is_conversation(value):
        raise BadPrompt(f"has {value!r:.60}, but a prompt is text, or a list of messages with a role and content")
    turns = [
        turn if len(turn) == 2 and turn["role"] in ROLES and type(turn["content"]) is str else _tidy(turn)
        for turn in value
    ]
    if turns[-1]["role"] == "assistant" and not prefill:
        raise BadPrompt(
            "ends with the assistant's answer; remove that turn, or, if the model is to continue it, call the column "
            "'prompt'"
        )
    if not turns[-1]["content"] and not any(turn["content"] for turn in turns):
        raise BadPrompt("has only empty messages")
    return turns


def kind_of(prompt: Prompt) -> Kind:
    """Returns a prompt's roles and content types. The chat template is tried on one prompt of each such kind."""
    return () if isinstance(prompt, str) else tuple([(turn["role"], type(turn["content"])) for turn in prompt])


def canonical(prompt: Prompt) -> bytes:
    """Encodes a prompt in the same way for every file format. The length is an upper bound on its number of tokens."""
    try:
        return (prompt if isinstance(prompt, str) else "".join(map(_turn_text, prompt))).encode()
    except UnicodeEncodeError as error:
        found = error.object[error.start]
        raise BadPrompt(f"has {found!r}, half of a character (a lone surrogate); remove it") from None


def _turn_text(turn: dict[str, Any]) -> str:
    if len(turn) == 2 and isinstance(turn["content"], str):
        return turn["role"].ljust(TURN_BYTES, "\0") + turn["content"]
    return json.dumps(turn, sort_keys=True, ensure_ascii=False, default=str)


def _is_conversation(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    for turn in value:
        if not (isinstance(turn, dict) and isinstance(turn.get("role"), str) and "content" in turn):
            return False
    return bool(value)


def _tidy(turn: dict[str, Any]) -> dict[str, Any]:
    """Normalizes a message's role, checks its content, and drops its null fields.

    Many chat templates silently skip a message from `User`, and treat Parquet's null `tool_calls` as a call.
    """
    role, content = find_column(ROLES, [turn["role"]]) or turn["role"], turn["content"]
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise BadPrompt("has a message with an image or another part that isn't text, which Trimtab can't train on")
    elif not isinstance(content, str) and not (content is None and role == "assistant"):
        raise BadPrompt(f"has a message whose content is {content!r:.60}, not text")
    return {key: value for key, value in turn.items() if value is not None or key == "content"} | {"role": role}


def _parse_messages(text: str) -> Any:
    """Parses messages that a CSV cell gives as JSON or as a Python literal. Returns None for any other text."""
    if "role" not in text or "content" not in text:
        return None
    for parse in (json.loads, ast.literal_eval) if len(text) < MIB else (json.loads,):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if _is_conversation(value) else None
    return None
