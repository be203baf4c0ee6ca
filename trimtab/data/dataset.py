"""The job's prompts and answers, checked row by row before any model loads."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from trimtab.data.columns import Keys, Row, cell, dotted_columns, find_column, is_null, listed, require_column
from trimtab.data.media import MEDIA_COLUMNS, holds_media
from trimtab.data.messages import (
    BadPrompt,
    Kind,
    Prompt,
    as_messages,
    as_prompt,
    canonical,
    kind_of,
    problem_text,
    without_padding,
)
from trimtab.data.prompt_format import PromptFormat
from trimtab.data.row_store import RowStore
from trimtab.data.size_limits import check_columns
from trimtab.data.sources import source_rows
from trimtab.data.tables import SUFFIXES
from trimtab.data.template_arguments import TEMPLATE_COLUMNS, template_arguments
from trimtab.errors import InputError

PROMPT_NAMES = ("prompt", "question", "problem", "messages", "instruction", "query", "input")
FINAL_ANSWER_NAMES = ("final_answer", "expected_answer", "reference_answer", "correct_answer", "gt_answer")
ANSWER_NAMES = (
    *("reward_model.ground_truth", "answer", "ground_truth", *FINAL_ANSWER_NAMES),
    *("solution", "target", "label", "output"),
)
MOST_UNANSWERED_SHARE = 0.25  # more blanks than this suggest the wrong column
HEAD_ROWS = 100  # the prompt and answer columns are looked for in this many rows
MAX_KINDS = 200
TEXT_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix != ".parquet")


class Dataset:
    def __init__(
        self,
        source: str,
        rows: Iterable[Row],
        prompt_column: str | None,
        answer_column: str | None,
        prompt_format: str | None = None,
        prompts_optional: bool = False,
    ) -> None:
        """`prompts_optional` is for an environment, whose `reset` may give the whole prompt."""
        self.source = source
        rows = iter(rows)
        head = list(islice(rows, HEAD_ROWS))
        if not head:
            raise InputError(f"{source} has no rows")
        self._names = {name: None for row in head for name in row}
        check_columns(source, len(self._names))
        self._fields = dotted_columns(head)
        self.format = PromptFormat(prompt_format, self._fields, source) if prompt_format else None
        self.prompt_column = prompt_format or self._choose_prompts(prompt_column, head)
        """The column's name, or the `prompt_format` that joins several. It is None if the rows have no prompts."""
        if self.prompt_column is None and not prompts_optional:
            raise self.unclear("prompt")
        self._prompts_optional = prompts_optional
        # Under `messages`, the assistant's last turn is the answer.
        self._prefill = "prompt" in (self.prompt_column or "").casefold()
        self._from_arrow = bool(source) and not source.lower().endswith(TEXT_SUFFIXES)
        self.answer_column = self._choose(answer_column, ANSWER_NAMES)
        self.prompt_bytes = array("I")
        self.problem_hashes = array("q")  # to find a row's problem in another dataset; valid only in this process
        self.examples: dict[Kind, int] = {}  # the first row with each kind of prompt
        self.unanswered = array("q")  # the rows with a blank answer
        self._hash = hashlib.sha256()
        self._rows = RowStore(self._checked(chain(head, rows)), source)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def parts(self) -> "dict[str, tuple[Dataset, range]]":
        """Each dataset that this one is made of by its name, with the numbers that its rows have here."""
        return {"": (self, range(len(self)))}

    def locate(self, row: int) -> "tuple[Dataset, int]":
        """Returns the part that has a row, and the row's number there."""
        return self, row

    def prompt(self, row: int) -> Prompt:
        return self._shown_prompt(self._rows[row])

    def template_input(self, row: int) -> tuple[Prompt, dict[str, Any]]:
        """Returns a row's prompt, and the tools and other arguments that the row gives to the chat template."""
        values = self._rows[row]
        return self._shown_prompt(values), template_arguments(values)

    def answer(self, row: int) -> Any:
        """Returns the answer with the type that the file gives it. Parquet's decimals and dates become text."""
        answer = cell(self._rows[row], self._fields[self.answer_column]) if self.answer_column else None
        return answer if isinstance(answer, str | int | float | list | dict | None) else str(answer)

    def row(self, row: int) -> Row:
        """Returns every column of a row, with None for the columns that only other rows have."""
        return self._names | self._rows[row]

    def fingerprint(self) -> str:
        """Returns a hash of the prompts and their order. Checkpoints store it, so the formula must never change."""
        return self._hash.hexdigest()[:16]

    def content_fingerprint(self) -> str:
        """Returns a hash of every cell of every row, so it follows the answers too. It reads all the rows again."""
        digest = hashlib.sha256()
        for row in range(len(self)):
            digest.update(row_text(self.row(row)).encode())
        return digest.hexdigest()[:16]

    def unclear(self, role: str) -> InputError:
        return InputError(
            f"can't tell which column of {self.source} contains the {role}s; "
            f"set data.{role}_column to one of {listed(list(self._fields))}"
        )

    def _choose(self, given: str | None, usual: Iterable[str]) -> str | None:
        columns = list(self._fields)
        return require_column(columns, given, self.source) if given else find_column(columns, usual)

    def _choose_prompts(self, given: str | None, head: list[Row]) -> str | None:
        """Prefers `messages` to a column of text that has only their last turn, and would lose the system prompt."""
        column = self._choose(given, PROMPT_NAMES)
        messages = self._choose(None, ["messages"])
        if given or not column or not messages:
            return column
        pairs = [(cell(row, self._fields[column]), as_messages(cell(row, self._fields[messages]))) for row in head]
        is_whole = all(_ends_with_question(turns, text) for text, turns in pairs)
        return messages if is_whole and any(len(turns) > 1 for _, turns in pairs) else column

    def _prompt_of(self, row: Row) -> Prompt:
        if self.format:
            value = self.format.filled(row)
        else:
            value = cell(row, self._fields[self.prompt_column]) if self.prompt_column else None
        return as_prompt(value, self._prefill, self._prompts_optional)

    def _shown_prompt(self, row: Row) -> Prompt:
        prompt = self._prompt_of(row)
        return without_padding(prompt) if self._from_arrow else prompt

    def _media_columns(self) -> list[str]:
        used = {self.prompt_column, self.answer_column, *(self.format.columns.values() if self.format else ())}
        return [name for name in self._names if name.lower() in MEDIA_COLUMNS and name not in used]

    def _checked(self, rows: Iterable[Row]) -> Iterator[Row]:
        media_columns = self._media_columns()
        answers: Keys | None = self._fields[self.answer_column] if self.answer_column else None
        for number, row in enumerate(rows):
            try:
                prompt = self._prompt_of(row)
                text = canonical(prompt)
            except BadPrompt as fault:
                where = f"column {self.prompt_column!r} of row {number} (counting from 0)"
                raise InputError(f"{self.source}: {where} {fault}") from None
            arguments = None if TEMPLATE_COLUMNS.isdisjoint(row) else self._arguments_of(row, number)
            self._hash.update(text + b"\xff")  # a byte that UTF-8 never uses
            argument_bytes = len(json.dumps(arguments, default=str)) if arguments else 0
            self.prompt_bytes.append(len(text) + argument_bytes)
            self.problem_hashes.append(hash(problem_text(prompt)))
            if len(self.examples) < MAX_KINDS:
                self.examples.setdefault((*kind_of(prompt), *(arguments or ())), number)
            if answers and _is_missing(cell(row, answers)):
                self.unanswered.append(number)
            if not row.keys() <= self._names.keys():
                self._names |= dict.fromkeys(row)
                check_columns(self.source, len(self._names))
                media_columns = self._media_columns()
            if media_columns:
                self._refuse_media(row, number, media_columns)
            yield row

    def _refuse_media(self, row: Row, number: int, columns: list[str]) -> None:
        for column in columns:
            if holds_media(row.get(column)):
                raise InputError(
                    f"{self.source}: row {number} (counting from 0) has media in {column!r}, which the model wouldn't "
                    "see, as Trimtab trains on text alone; remove such rows, or rename the column if it is only for "
                    "the reward or the environment"
                )

    def _arguments_of(self, row: Row, number: int) -> dict[str, Any]:
        try:
            return template_arguments(row)
        except BadPrompt as fault:
            raise InputError(f"{self.source}: row {number} (counting from 0) {fault}") from None


def load_dataset(
    source: str,
    prompt_column: str | None,
    answer_column: str | None,
    subset: str | None = None,
    split: str | None = None,
    prompt_format: str | None = None,
    prompts_optional: bool = False,
) -> Dataset:
    """Loads `source`, which is the absolute path of a file or a folder, or a name on the Hugging Face hub."""
    rows = source_rows(source, subset, split)
    return Dataset(source, rows, prompt_column, answer_column, prompt_format, prompts_optional)


def require_answers(dataset: Dataset) -> None:
    """Refuses data in which more than a few rows have no answer."""
    escape = "if the reward can score a row that has no answer, set data.keep_unanswered = true"
    if dataset.answer_column is None:
        raise InputError(f"the reward needs answers, but Trimtab {dataset.unclear('answer')}; {escape}")
    count = len(dataset.unanswered)
    if count > MOST_UNANSWERED_SHARE * len(dataset):
        raise InputError(
            f"{dataset.source}: row {dataset.unanswered[0]} (counting from 0) has nothing in "
            f"{dataset.answer_column!r}, which is blank in {count:,} of {len(dataset):,} rows; {escape}"
        )


def row_text(row: Row) -> str:
    """Writes a row in a way that depends neither on the order of its columns nor on those that it lacks."""
    return json.dumps({name: value for name, value in row.items() if value is not None}, sort_keys=True, default=str)


def _ends_with_question(turns: list[dict[str, Any]], text: Any) -> bool:
    if not (turns and isinstance(text, str) and turns[-1]["role"] == "user"):
        return False
    return text.strip() in problem_text(turns[-1:])


def _is_missing(answer: Any) -> bool:
    """Says whether an answer is blank or null. 0 and false are answers."""
    if isinstance(answer, list):
        return all(map(_is_missing, answer))
    return not answer.strip() if isinstance(answer, str) else is_null(answer)
