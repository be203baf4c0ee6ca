"""Looks for signs that the model won't see what the user means it to. None of them stops a run."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from trimtab.config.job import Data, Job
from trimtab.data.columns import find_column, listed
from trimtab.data.dataset import HEAD_ROWS, Dataset
from trimtab.data.held_out import MIN_SCORED_SHARE, HeldOut, HeldOutSample
from trimtab.data.media import holds_media
from trimtab.data.messages import as_messages, problem_text
from trimtab.data.prompts import Prompts
from trimtab.data.template_arguments import TEMPLATE_COLUMNS

FEW_LEFT_OUT_SHARE = 0.1
PARTS_OF_PROBLEMS = ("body", "context", "passage", "input", "instruction", "choices", "options", "table")
NOT_PART_OF_PROBLEMS = re.compile(
    "answer|solution|rational|explan|reason|response|output|completion|target|label|truth|formula|equation"
    "|source|url|type|topic|subject|categor|field|domain|info|meta|test|code|chosen|rejected",
    re.IGNORECASE,
)
LIKE_MEDIA = re.compile("image|img|picture|photo|figure|diagram|screenshot|video|audio", re.IGNORECASE)
SENTENCE = re.compile(r"(\S+\s+){3}\S|[\u3040-\u9fff]{8}")
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
LOCAL_NUMBER = re.compile(r"-?(\d+,(\d{1,2}|\d{4,})|\d{1,3}(\.\d{3})+,\d+)|\([\d.]+\)|[\d.,]+-")
"""A decimal comma, or a negative number as accountants write it. Each could also be a list or a formula."""
TEMPLATE_MARK = re.compile(r"\s*(<[|\uff5c][^<>\s]+[|\uff5c]>|\[INST\]|<start_of_turn>|<s>|<bos>)")


def data_warnings(prompts: Prompts, job: Job, reward_arguments: Collection[str], has_tools: bool) -> list[str]:
    """An environment is given the whole row, so with one no column counts as unused."""
    warnings = list(_about_blank_answers(prompts))
    for name, (part, _) in prompts.dataset.parts.items():
        about_part = list(_about_spreadsheets(part))
        if not job.hands_over_rows:
            about_part += _about_columns(part, reward_arguments)
        warnings += [f"In {name}: {warning}" if name else warning for warning in about_part]
    warnings += _about_templating(prompts, job.data)
    warnings += _about_template_arguments(prompts, job.data, has_tools)
    return warnings


def held_out_warnings(held_out: HeldOut, job: Job) -> Iterator[str]:
    for name, sample in held_out.samples.items():
        which = f"the held-out set {name}" if name else "the held-out set"
        yield from _about_overlap(held_out, sample, which)
        yield from _about_rows_left_out(sample, which, job.data.max_prompt_tokens)


def _about_overlap(held_out: HeldOut, sample: HeldOutSample, which: str) -> Iterator[str]:
    if trained := held_out.in_training.intersection(sample.tokens):
        _, row = held_out.dataset.locate(min(trained))
        how_many = "All" if len(trained) == len(sample.tokens) else f"{len(trained):,} of"
        yield (
            f"{how_many} the {len(sample.tokens):,} prompts drawn from {which} are in the training data too, such as "
            f"its row {row}, so its score overstates what the model does on new problems. Give [eval] rows that [data] "
            "lacks."
        )


def _about_rows_left_out(sample: HeldOutSample, which: str, max_prompt_tokens: int) -> Iterator[str]:
    if sample.too_long + sample.unusable <= FEW_LEFT_OUT_SHARE * sample.drawn:
        return
    causes = {
        f"are longer than data.max_prompt_tokens ({max_prompt_tokens})": sample.too_long,
        "have no answer or can't be used": sample.unusable,
    }
    found = " and ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
    is_partial = len(sample.tokens) < MIN_SCORED_SHARE * sample.drawn
    effect = "will be partial, and can't choose the best model" if is_partial else "will leave them out"
    yield f"Of the {sample.drawn:,} rows drawn from {which}, {found}. Its scores {effect}."


def _about_blank_answers(prompts: Prompts) -> Iterator[str]:
    if rows := prompts.unanswered:
        yield (
            f"{prompts.dataset.answer_column!r} is blank in {len(rows):,} of the rows, such as row {min(rows)}. "
            "They are left out."
        )


def _about_spreadsheets(dataset: Dataset) -> Iterator[str]:
    if not dataset.source.lower().endswith((".csv", ".tsv")):
        return
    last = dataset.prompt(len(dataset) - 1)
    if isinstance(last, str) and TOTAL.fullmatch(last.strip()):
        yield f"The last row's prompt is {last!r}. If that is a spreadsheet's total, delete the row."
    for row in range(min(HEAD_ROWS, len(dataset))):
        answer = dataset.answer(row)
        if isinstance(answer, str) and LOCAL_NUMBER.fullmatch(answer.strip()):
            yield (
                f"The answer in row {row} is {answer!r}, and is taken as it stands. If it is one number, as a "
                "spreadsheet writes it, save it in the form -1234.5."
            )
            return


def _about_columns(dataset: Dataset, reward_arguments: Collection[str]) -> Iterator[str]:
    if dataset.format:
        if dataset.answer_column in dataset.format.columns.values():
            yield f"data.prompt_format puts the answer column, {dataset.answer_column!r}, into the prompt."
        return
    head = [(dataset.prompt(row), dataset.row(row)) for row in range(min(HEAD_ROWS, len(dataset)))]
    texts = [(prompt, row) for prompt, row in head if isinstance(prompt, str)]
    used = {dataset.prompt_column, dataset.answer_column, *TEMPLATE_COLUMNS, *reward_arguments}
    spare = [name for name in head[0][1] if name not in used]
    media = [name for name in spare if LIKE_MEDIA.search(name) and any(holds_media(row[name]) for _, row in head)]
    if media:
        yield f"The model never sees the media in {listed(media)}, as Trimtab trains on text alone."
    chats = [name for name in spare if any(as_messages(row[name]) for _, row in head)]
    for name in (name for name in chats if any(_adds_turns(prompt, row[name]) for prompt, row in texts)):
        yield (
            f"The prompts come from {dataset.prompt_column!r} alone, and the model never sees the other messages in "
            f'{name!r}. To use them, remove any final answer from them and set data.prompt_column = "{name}".'
        )
    candidates = [name for name in spare if name not in media + chats and not NOT_PART_OF_PROBLEMS.search(name)]
    unused = [name for name in candidates if 5 * sum(_adds_to(*each, name) for each in texts) > len(texts)]
    if unused:
        joined = " ".join(f"{{{name}}}" for name in head[0][1] if name in unused or name == dataset.prompt_column)
        yield (
            f"The prompts come from {dataset.prompt_column!r} alone, and the model never sees the text in "
            f'{listed(unused)}. If that is part of the problem, set data.prompt_format = "{joined}".'
        )


def _adds_turns(prompt: str, cell: Any) -> bool:
    """Says whether a cell's messages ask more than the prompt does. A final turn of the assistant is the answer."""
    turns = as_messages(cell)
    asked = turns[:-1] if turns and turns[-1]["role"] == "assistant" else turns
    return any(problem_text([turn]).strip() not in prompt for turn in asked)


def _adds_to(prompt: str, row: dict[str, Any], column: str) -> bool:
    value = row[column]
    if not value or (isinstance(value, str) and value.strip() in prompt):
        return False
    return bool(find_column(PARTS_OF_PROBLEMS, [column]) or (isinstance(value, str) and SENTENCE.search(value)))


def _about_templating(prompts: Prompts, settings: Data) -> Iterator[str]:
    dataset = prompts.dataset
    template = prompts.template
    head = [dataset.prompt(row) for row in range(min(HEAD_ROWS, len(dataset)))]
    if any(map(template.is_templated, head)) and (settings.system_prompt or settings.chat_template_kwargs):
        yield (
            "Some prompts are already templated, and go to the model as they are, without data.system_prompt or "
            "data.chat_template_kwargs."
        )
    marked = [each for each in head if TEMPLATE_MARK.match(problem_text(each)) and not template.is_templated(each)]
    if template.applies and marked:
        as_text = "" if isinstance(marked[0], str) else "give them as text and not as messages, and "
        yield (
            "Some prompts look templated already, perhaps for another model, and will be templated again. To use them "
            f"as they are, {as_text}set data.apply_chat_template = false."
        )


def _about_template_arguments(prompts: Prompts, settings: Data, has_tools: bool) -> Iterator[str]:
    dataset = prompts.dataset
    template = prompts.template
    names = {name for row in dataset.examples.values() for name in dataset.template_input(row)[1]}
    names |= (settings.chat_template_kwargs or {}).keys()
    source = str(template.tokenizer.chat_template) if template.applies else ""
    if "tools" in names and has_tools:
        yield "The rows offer tools, but the model is shown those of [environment] in their place."
    elif "tools" in names:
        yield "The rows offer tools, but nothing can run them. To have them run, set environment.tools."
    if has_tools:
        names.add("tools")
    if unread := sorted(name for name in names if not re.search(rf"\b{re.escape(name)}\b", source)):
        cause = "the model's chat template doesn't use" if source else "no chat template is applied, so nothing uses"
        yield f"The model won't see all that it is given, because {cause} {listed(unread)}."
