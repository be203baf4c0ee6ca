"""Tokenizes a dataset's prompts. A row that can't be used is left out and counted. None is ever truncated."""

import contextlib
import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from trimtab.data.chat_template import ChatTemplate, Rendered, is_blank
from trimtab.data.dataset import Dataset
from trimtab.data.reply_text import ReplyText
from trimtab.errors import InputError

COUNT_BUDGET_S = 2.0
PROBE_ROWS = 50
FEW_UNUSABLE = 10
FEW_UNUSABLE_SHARE = 0.01
MAX_TOKEN_BYTES = 256
ALWAYS_TOKENIZED_BYTES = 100_000


class Prompts:
    def __init__(
        self,
        dataset: Dataset,
        template: ChatTemplate,
        max_prompt_tokens: int,
        unanswered: Iterable[int] = (),
        vocabulary: int | None = None,
    ) -> None:
        """The `unanswered` rows are left out. `vocabulary` is the number of tokens that the model can take."""
        self.too_long: set[int] = set()
        """The rows that `fitting` has turned down for their length."""
        self.unusable: dict[int, str] = {}
        """The rows that `fitting` has turned down because the template or the model can't take them, and why."""
        self.dataset = dataset
        self.template = template
        self.unanswered = frozenset(unanswered)
        self.reply_text = ReplyText(template.tokenizer)
        self._limit = max_prompt_tokens
        self._sizes = np.asarray(dataset.prompt_bytes)
        self._vocabulary = vocabulary
        self._prepared: tuple[dict[int, list[int]], ...] = ({},)
        """The tokens from the last two calls of `prepare`, by row."""

    def check(self) -> None:
        """Fail now if no prompt would ever fit, or if the template refuses some kind of conversation."""
        for row in self.dataset.examples.values():
            self._if_fits(row)
        by_size = self._by_size()
        for name, (_, rows) in self.dataset.parts.items():
            answered = (row for row in map(int, by_size) if row in rows and row not in self.unanswered)
            if not any(map(self.fitting, islice(answered, PROBE_ROWS))):
                if causes := [cause for row, cause in self.unusable.items() if row in rows]:
                    raise InputError(causes[0])
                which = f"every prompt of {name}" if name else "every prompt"
                raise InputError(f"{which} is longer than data.max_prompt_tokens ({self._limit}), even the shortest")

    def fitting(self, row: int) -> list[int] | None:
        """Return the row's tokens, or None if the row is left out."""
        if row in self.too_long or row in self.unusable or row in self.unanswered:
            return None
        try:
            tokens = self._if_fits(row)
        except InputError as error:
            self.unusable[row] = str(error)
            if len(self.unusable) > max(FEW_UNUSABLE, FEW_UNUSABLE_SHARE * len(self.dataset)):
                raise InputError(f"{len(self.unusable)} rows can't be used, which is too many: {error}") from error
            return None
        if tokens is None:
            self.too_long.add(row)
        return tokens

    def count_too_long(self, budget_s: float = COUNT_BUDGET_S) -> tuple[int, bool]:
        """Return how many prompts are too long, and whether that is exact. If time runs out, it is an estimate."""
        deadline = time.monotonic() + budget_s
        rows = np.random.default_rng(0).permutation(self._maybe_too_long())
        found = 0
        for tried, row in enumerate(map(int, rows), 1):
            if self.fitting(row) is None and row in self.too_long:
                found += 1
            if tried < len(rows) and time.monotonic() >= deadline:
                return round(found * len(rows) / tried), False
        return found, True

    def prepare(self, rows: list[int]) -> None:
        """Tokenize rows that will soon be needed. Call it on another thread, as the tokenizer releases the GIL."""
        with contextlib.suppress(InputError):  # it is raised again when its row is asked for
            rows = [row for row in rows if not self._is_huge(row)]
            tokens = self.template.encode([self.rendered(row) for row in rows])
            self._prepared = self._prepared[-1], dict(zip(rows, tokens, strict=True))

    def tokenize(self, row: int) -> list[int]:
        prepared = (rows[row] for rows in self._prepared if row in rows)
        tokens = next(prepared, None) or self.template.encode([self.rendered(row)])[0]
        if not tokens:
            if is_blank(self.dataset.prompt(row)):
                return [0]  # the environment gives this row's prompt, so these tokens are only counted
            raise InputError(f"the model's tokenizer makes no tokens of row {row}")
        highest = max(tokens)
        if self._vocabulary and highest >= self._vocabulary:
            raise InputError(f"row {row} has token {highest}, but the model has only {self._vocabulary} tokens")
        return list(tokens)

    def rendered(self, row: int) -> Rendered:
        return self.template.render(*self.dataset.template_input(row), f"row {row}")

    def text(self, tokens: Iterable[int]) -> str:
        """Decode a prompt in the same way as a response, which is without special tokens."""
        return self.reply_text.decode(tokens, is_prompt=True)

    def _is_huge(self, row: int) -> bool:
        """Spot a prompt that can't fit without tokenizing it, which for megabytes would stall the run for seconds."""
        return int(self._sizes[row]) > max(ALWAYS_TOKENIZED_BYTES, MAX_TOKEN_BYTES * self._limit)

    def _if_fits(self, row: int) -> list[int] | None:
        if self._is_huge(row):
            return None
        tokens = self.tokenize(row)
        return tokens if len(tokens) <= self._limit else None

    def _maybe_too_long(self) -> Any:
        """Return the rows that may be too long. A token takes at least a byte, so the rest needn't be tokenized."""
        rows = self._by_size()
        examples = [self.fitting(row) for row in (int(rows[0]), *self.dataset.examples.values())]
        # A whole prompt's tokens are a safe bound on what the template and the system prompt add to its kind.
        added = max(self._limit if tokens is None else len(tokens) for tokens in examples)
        short = int(np.count_nonzero(self._sizes <= self._limit - added))
        # The bound is wrong for a template that repeats the prompt, so try it on the longest rows that it passes.
        is_safe = all(self.fitting(row) or row not in self.too_long for row in rows[:short][-PROBE_ROWS:].tolist())
        return rows[short:] if is_safe else rows

    def _by_size(self) -> Any:
        return np.argsort(self._sizes, kind="stable")
