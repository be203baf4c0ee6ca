"""Tokenizes a dataset's prompts. A prompt that is too long is left out and counted, never truncated."""

import contextlib
import time
from typing import Any

import numpy as np

from trimtab.errors import InputError
from trimtab.inputs.dataset import Dataset

COUNT_BUDGET_S = 2.0
PROBE_ROWS = 50
MAX_TOKEN_BYTES = 256
ALWAYS_TOKENIZED_BYTES = 100_000


class Prompts:
    def __init__(self, dataset: Dataset, tokenizer: Any, system_prompt: str | None, max_prompt_tokens: int) -> None:
        self.too_long: set[int] = set()
        """The rows that `fitting` has turned down."""
        self.dataset, self._tokenizer, self._system = dataset, tokenizer, system_prompt
        self._limit, self._sizes = max_prompt_tokens, np.asarray(dataset.prompt_bytes)
        self._prepared: tuple[dict[int, list[int]], ...] = ({},)
        """The tokens from the last two calls of `prepare`, by row."""

    def check(self) -> None:
        """Fail now if no prompt would ever fit, or if the template refuses some kind of conversation."""
        for row in self.dataset.examples.values():
            self._if_fits(row)
        if not any(map(self._if_fits, self._by_size()[:PROBE_ROWS].tolist())):
            raise InputError(f"every prompt is longer than data.max_prompt_tokens ({self._limit}), even the shortest")

    def fitting(self, row: int) -> list[int] | None:
        if row in self.too_long or (tokens := self._if_fits(row)) is None:
            self.too_long.add(row)
            return None
        return tokens

    def count_too_long(self, budget_s: float = COUNT_BUDGET_S) -> tuple[int, bool]:
        """Return how many prompts are too long, and whether that is exact. If time runs out, it is an estimate."""
        deadline = time.monotonic() + budget_s
        rows = np.random.default_rng(0).permutation(self._doubtful())
        found = 0
        for seen, row in enumerate(rows, 1):
            found += self._if_fits(int(row)) is None
            if seen < len(rows) and time.monotonic() >= deadline:
                return round(found * len(rows) / seen), False
        return found, True

    def prepare(self, rows: list[int]) -> None:
        """Tokenize rows that will soon be needed. Call it on another thread, as the tokenizer releases the GIL."""
        with contextlib.suppress(InputError):  # it is raised again when its row is asked for
            rows = [row for row in rows if not self._is_huge(row)]
            prepared = dict(zip(rows, self._encode([self._text(row) for row in rows]), strict=True)) if rows else {}
            self._prepared = self._prepared[-1], prepared

    def tokenize(self, row: int) -> list[int]:
        prepared = (rows[row] for rows in self._prepared if row in rows)
        if not (tokens := next(prepared, None) or self._encode([self._text(row)])[0]):
            raise InputError(f"the model's tokenizer makes no tokens of row {row}")
        return list(tokens)

    def _text(self, row: int) -> str:
        prompt, system = self.dataset.prompt(row), self._system
        if not self._tokenizer.chat_template:
            if not isinstance(prompt, str):
                raise InputError(f"row {row} holds chat messages, but the model has no chat template")
            return f"{system}\n\n{prompt}" if system else prompt
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template is a program, and raises what it likes
            raise InputError(f"the model's chat template refuses row {row}: {error}") from error

    def _encode(self, texts: list[str]) -> list[list[int]]:
        bare = not self._tokenizer.chat_template
        return self._tokenizer(texts, add_special_tokens=bare, return_attention_mask=False, verbose=False)["input_ids"]

    def _is_huge(self, row: int) -> bool:
        """Spot a prompt that can't fit without tokenizing it, which for megabytes would stall the run for seconds."""
        return int(self._sizes[row]) > max(ALWAYS_TOKENIZED_BYTES, MAX_TOKEN_BYTES * self._limit)

    def _if_fits(self, row: int) -> list[int] | None:
        return None if self._is_huge(row) or len(tokens := self.tokenize(row)) > self._limit else tokens

    def _doubtful(self) -> Any:
        """Return the rows that may be too long. A token takes at least a byte, so the rest needn't be tokenized."""
        rows = self._by_size()
        examples = [self._if_fits(row) for row in (int(rows[0]), *self.dataset.examples.values())]
        # A whole prompt's tokens are a safe bound on what the template and the system prompt add to its kind.
        added = max(self._limit if tokens is None else len(tokens) for tokens in examples)
        short = int(np.count_nonzero(self._sizes <= self._limit - added))
        # The bound is wrong for a template that repeats the prompt, so try it on the longest rows that it passes.
        is_safe = all(map(self._if_fits, rows[:short][-PROBE_ROWS:].tolist()))
        return rows[short:] if is_safe else rows

    def _by_size(self) -> Any:
        return np.argsort(self._sizes, kind="stable")
