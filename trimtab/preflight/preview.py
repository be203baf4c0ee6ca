"""Shows what a run would do before any GPU is taken: what the model would see, and what a response would score."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trimtab.config.job import Job
from trimtab.config.job_data import load_training_data, model_of, prompts_of
from trimtab.config.user_code.errors import RewardError
from trimtab.data.columns import Row
from trimtab.data.dataset import Dataset
from trimtab.data.prompts import Prompts
from trimtab.data.tables import read_rows
from trimtab.episodes.environments.replies import completions_of
from trimtab.episodes.rewards.pool import RewardPool, reward_set_of, rewards_in_words
from trimtab.errors import InputError
from trimtab.preflight.checks import CheckedJob
from trimtab.preflight.environment_trial import rehearsal

SAMPLED_ROWS = 500
NEED_THE_TOKENIZER = {"completion_ids", "prompt_text"}
MAY_BE_SPECIAL = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")
"""A run shows a reward no special tokens. If the responses seem to have none, `score` needn't wait for a tokenizer."""


def describe_data(checked: CheckedJob) -> dict[str, Any]:
    """Return the part of `--dry-run`'s result that is about the data."""
    prompts = checked.train
    dataset = checked.train.dataset
    for row in range(0, len(dataset), max(1, len(dataset) // SAMPLED_ROWS)):  # to find rows that can't be used
        prompts.fitting(row)
    too_long, exact = prompts.count_too_long()
    warnings = [*checked.warnings, *checked.adaptations]
    if prompts.unusable:
        warnings.append(f"Some rows can't be used, and are left out: {next(iter(prompts.unusable.values()))}.")
    rendered = prompts.rendered(0)
    return {
        "rows": len(dataset),
        "prompt_column": dataset.prompt_column,
        "answer_column": dataset.answer_column,
        "first_prompt": dataset.prompt(0),
        "first_answer": dataset.answer(0),
        "rendered_prompt": (checked.trial_episode or {}).get("prompt", rendered.text),
        "trial_episode": checked.trial_episode,
        "prompts_too_long": too_long,
        "prompts_too_long_exact": exact,
        "rows_left_out": too_long + len(prompts.unanswered) + len(prompts.unusable),
        "warnings": warnings,
    }


def score_responses(job: Job, path: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Score each line of a file as a group of its own, in the processes and with the arguments that a run uses."""
    dataset = load_training_data(job)
    lines = [
        _row_and_response(line, f"{path}: response {number}", dataset) for number, line in enumerate(read_rows(path))
    ]
    results = asyncio.run(_play(job, dataset, lines) if job.environment else _score(job, dataset, lines, say))
    return {
        "scores": [None if isinstance(result, str) else result for result in results],
        "errors": [result if isinstance(result, str) else None for result in results],
        "rows": [row for row, _ in lines],
    }


def _row_and_response(line: Row, where: str, dataset: Dataset) -> tuple[int, str]:
    row = line.get("row")
    response = line.get("response")
    number = str(row).strip().removesuffix(".0")  # a CSV cell is text, and pandas may have made it a float
    if not (number.isdecimal() and len(number) < 20 and int(number) < len(dataset)):
        raise InputError(
            f"{where} (counting from 0) has {row!r:.40} as 'row', but it should be 0 to {len(dataset) - 1}"
        )
    if not isinstance(response, str):
        raise InputError(f"{where} (counting from 0) has {response!r:.40} as 'response', but it should be text")
    return int(number), response


async def _score(
    job: Job, dataset: Dataset, lines: list[tuple[int, str]], say: Callable[[str], None]
) -> list[float | str]:
    """Return each line's score, or the reason why it has none."""
    pool = RewardPool(reward_set_of(job), job.reward.workers or 1, job.reward.timeout_s)

    async def score(row: int, response: str) -> float | str:
        ids = None
        text = ""
        conversations = None
        if prompts:
            prompt = prompts.fitting(row) or []
            ids = [prompts.template.tokenizer.encode(response, add_special_tokens=False, verbose=False)]
            text = prompts.text(prompt)
            response = prompts.reply_text.shown(response)
            conversations = completions_of(prompts, row, prompt, ids) if "completions" in pool.arguments else None
        try:
            return (await pool.score(dataset, row, [response], ids, text, conversations=conversations))[0]
        except RewardError as error:
            return str(error)

    try:
        arguments = await pool.start()
        if "answer" in arguments and not (dataset.answer_column or job.data.keep_unanswered):
            raise InputError(f"the reward needs answers, but Trimtab {dataset.unclear('answer')}")
        has_marks = any(MAY_BE_SPECIAL.search(response) for _, response in lines)
        prompts = _prompts(job, dataset, say) if has_marks or NEED_THE_TOKENIZER.intersection(arguments) else None
        return await asyncio.gather(*(score(*line) for line in lines))
    except RewardError as error:
        raise InputError(f"{rewards_in_words(job)} can't be loaded: {error}") from None
    finally:
        await pool.stop()


async def _play(job: Job, dataset: Dataset, lines: list[tuple[int, str]]) -> list[float | str]:
    """With an environment, each response is the only reply of an episode."""
    results: list[float | str] = []
    async with rehearsal(job, model_of(job)) as trial:
        for row, response in lines:
            try:
                played = await trial.score_reply(dataset, row, response)
                results.append(played.get("error") or played["reward"])
            except RewardError as error:
                results.append(str(error))
    return results


def _prompts(job: Job, dataset: Dataset, say: Callable[[str], None]) -> Prompts | None:
    try:
        model = model_of(job)
    except InputError as error:
        say(
            "warning: the reward gets each response as it is, no prompt_text, and bytes for token ids, so a run may "
            f"score otherwise: {error}"
        )
        return None
    return prompts_of(dataset, job, model, needs_answers=False)
