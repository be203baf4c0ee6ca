"""Keeps text from becoming the tokens with which a chat template marks turns, calls and results.

`escaped` puts a break inside each such token's spelling. The break passes through a template like any word, and
`encode` ends a token there and leaves it out. The `sanitize_control_tokens` of `transformers` is newer than the
oldest version that vLLM needs, and `split_special_tokens` misses the added tokens that aren't marked special.
"""

import copy
import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any

BREAK = f"x{secrets.token_hex(8)}"
BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class ControlTokens:
    """They are the special tokens, the added tokens of the form `<|name|>`, and the tags that the template writes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        source = str(tokenizer.chat_template or "")
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        self.special = frozenset(token.content for token in added if token.special)
        tags = [token.content for token in added if token.content[0] in "<["]
        self._pattern = any_of([*self.special, *(tag for tag in tags if tag in source or BARRED.fullmatch(tag))])

    def found_in(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def escaped(self, value: Any, but: Collection[str] = ()) -> Any:
        """Escapes a text, or every text in lists and dicts. The tokens in `but` are left as they are."""
        if isinstance(value, dict):
            return {self.escaped(key, but): self.escaped(each, but) for key, each in value.items()}
        if isinstance(value, list):
            return [self.escaped(each, but) for each in value]
        if not isinstance(value, str):
            return value

        def broken(match: re.Match[str]) -> str:
            token = match[0]
            return token if token in but else token[0] + BREAK + self.escaped(token[1:], but)

        return self._pattern.sub(broken, value)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if BREAK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        tokens = self._with_break.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        break_token = self._with_break.convert_tokens_to_ids(BREAK)
        return [token for token in tokens if token != break_token]

    @cached_property
    def _with_break(self) -> Any:
        """A copy, because the job's tokenizer is saved with the model."""
        from tokenizers import AddedToken

        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.add_tokens([AddedToken(BREAK, normalized=False)])
        return tokenizer


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the strings."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, strings), key=len, reverse=True))) or "(?!)")
