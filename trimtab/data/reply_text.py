"""Makes the text that rewards and environments are shown: no special tokens, and any thinking in `<think>` tags.

Many models mark their thinking with special tokens. Dropping those would glue the thinking to the answer.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from trimtab.data.control_tokens import any_of

THINK = "<think>"
END_THINK = "</think>"


class Marks(NamedTuple):
    """One family's marks, as regular expressions."""

    opening: str
    closing: str
    header: str = "(?!)"
    """What opens a part that isn't thinking. It matters where `closing` ends those parts too."""


MARKS_BY_TOKEN = {
    "<|channel>": Marks(r"<\|channel>(?:thought\n?)?", r"<channel\|>"),  # Gemma 4
    "<|channel|>": Marks(  # gpt-oss
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>(?:<\|start\|>assistant)?",
        r"(?:<\|channel\|>final[^<]*(?:<\|constrain\|>\w+)?)?<\|message\|>",
    ),
    "<|message|>": Marks(  # Muse
        r" ?to=self<\|message\|>", r"<\|eom\|>(?:<\|start\|>assistant)?", r"(?: ?to=user)?<\|message\|>"
    ),
    "<|content_thinking|>": Marks(r"<\|content_thinking\|>", r"<\|end_message\|>", r"<\|content_\w+\|>"),  # Inkling
    "[THINK]": Marks(r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    THINK: Marks(THINK, END_THINK),
}
"""The first of these tokens that a tokenizer has tells its family."""
THINKING_FIELDS = ("thinking", "reasoning_content", "reasoning")


class ReplyText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._dropped = any_of(special - {THINK, END_THINK})
        marks = _marks_of(tokenizer, special)
        is_plain = marks == MARKS_BY_TOKEN[THINK] and not special & {THINK, END_THINK}
        self._marks = None
        if marks and not is_plain:
            self._marks = re.compile("|".join(f"(?P<{name}>{mark})" for name, mark in marks._asdict().items()))

    def decode(self, tokens: Iterable[int], is_prompt: bool = False) -> str:
        if self._marks is None:
            return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))
        return self.shown(self._tokenizer.decode(list(tokens)), is_prompt)

    def shown(self, text: str, is_prompt: bool = False) -> str:
        """`text` has its special tokens. A reply may start inside the thinking, if its prompt has opened that."""
        may_be_thinking = not is_prompt

        def tag(mark: re.Match[str]) -> str:
            nonlocal may_be_thinking
            was_thinking = may_be_thinking
            may_be_thinking = mark.lastgroup == "opening"
            if mark.lastgroup == "closing":
                return END_THINK if was_thinking else mark[0]
            return THINK if may_be_thinking else ""

        return self._dropped.sub("", self._marks.sub(tag, text) if self._marks else text)


def _marks_of(tokenizer: Any, special: set[str]) -> Marks | None:
    """Another family is known by its `response_template`, if that opens the thinking with a special token."""
    added = tokenizer.get_added_vocab()
    listed = next((token for token in MARKS_BY_TOKEN if token in added), None)
    if listed:
        return MARKS_BY_TOKEN[listed]
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    for field in (fields[name] for name in THINKING_FIELDS if name in fields):
        opening = delimiter_of(field, "open")
        closing = delimiter_of(field, "close")
        if opening and closing and any_of(special).search(opening.replace("\\", "")):
            return Marks(opening, closing)
    return None


def delimiter_of(field: dict[str, Any], side: str) -> str | None:
    """The regular expression for the "open" or "close" of a field of a `response_template`."""
    if literals := field.get(side):
        return any_of([literals] if isinstance(literals, str) else literals).pattern
    return field.get(f"{side}_pattern")
