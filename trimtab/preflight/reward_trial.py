"""Tries the reward before any model loads."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trimtab.config.job import Job
from trimtab.config.user_code.errors import RewardDeclined, RewardError
from trimtab.data.columns import find_column
from trimtab.data.dataset import Dataset, require_answers
from trimtab.episodes.rewards.conventions import ANSWER_PARAMETERS
from trimtab.episodes.rewards.pool import RewardPool, reward_set_of, rewards_in_words
from trimtab.errors import InputError
from trimtab.preflight.trial_answers import answer_texts, spells_out_a_response

BUDGET_S = 3.0
NONSENSE = "A trial response."
FORMS = (
    "{}",
    "The answer is \\boxed{{{}}}.",
    "So it is.\n#### {}",
    "####{}",
    "<think>So it is.</think>\n<answer>{}</answer>",
    "Answer: {}",
)
"""The usual ways to give an answer. A reward that pays for none of them is probably not wired to the data."""


class RewardTrial(NamedTuple):
    arguments: list[str]
    """The names of the arguments that the reward takes. They include "answer" if it reads answers."""
    warnings: list[str]


async def try_reward(job: Job, data: Dataset, held_out: Dataset | None, rows: int) -> RewardTrial:
    """Refuse a reward that fails on a first row. Then give it the expected answers of up to `rows` rows.

    A row takes up to 7 responses, or 28 if its answer is a list or a dict.
    """
    pool = RewardPool(reward_set_of(job), 1, job.reward.timeout_s)
    doing = "can't be loaded"
    try:
        arguments = await pool.start()
        needs_answers = reads_answers(arguments, data)
        datasets = [data, held_out] if held_out else [data]
        for dataset, row, where in first_rows(datasets, needs_answers and not job.data.keep_unanswered):
            doing = f"failed when it was tried on {where}"
            answer = dataset.answer(row)
            response = NONSENSE if answer is None else answer_texts(answer)[0]
            with contextlib.suppress(RewardDeclined):
                await pool.score(dataset, row, [response])
        if reward_set_of(job).advantage:
            doing = "failed when it was tried on a group"
            size = job.rollout.group_size
            for rewards in (mixed_rewards(size), [0.0] * size):
                await pool.advantages(rewards, [job.rollout.max_tokens] * size)
        if not needs_answers:
            return RewardTrial(arguments, [])
        return RewardTrial([*arguments, "answer"], await _warnings(pool, data, rows))
    except RewardError as error:
        raise InputError(f"{rewards_in_words(job)} {doing}: {error}") from None
    finally:
        await pool.stop()


def reads_answers(arguments: list[str], dataset: Dataset) -> bool:
    return "answer" in arguments or any(_gets_the_answer(name, dataset) for name in arguments)


def first_rows(datasets: list[Dataset], requires_answers: bool) -> Iterator[tuple[Dataset, int, str]]:
    """Yield a row of each part of each dataset, with words that name it. It is the first with an answer, if any."""
    for dataset in datasets:
        for part, numbers in dataset.parts.values():
            if requires_answers:
                require_answers(part)
            row = next(iter(_answered(part, 1)), 0)
            yield dataset, numbers[row], f"row {row} of {part.source}"


def mixed_rewards(group_size: int) -> list[float]:
    return [float(index % 2) for index in range(group_size)]


def _gets_the_answer(parameter: str, dataset: Dataset) -> bool:
    """A TRL reward's `solution` gets the answer, unless the data has another column of that name."""
    column = find_column(list(dataset.row(0)), [parameter])
    return parameter in ANSWER_PARAMETERS and column in (None, dataset.answer_column)


async def _warnings(pool: RewardPool, dataset: Dataset, rows: int) -> list[str]:
    deadline = time.monotonic() + BUDGET_S
    tried = 0
    unpaid: dict[int, float] = {}
    failed: dict[int, str] = {}
    for row in _answered(dataset, rows):
        tried += 1
        try:
            score = await _score_if_unpaid(pool, dataset, row)
            if score is not None and spells_out_a_response(dataset.answer(row)):
                unpaid[row] = score
        except RewardDeclined:
            pass
        except RewardError as error:
            failed[row] = str(error).partition("\n")[0]
        if time.monotonic() > deadline:
            break
    warnings = []
    if unpaid:
        row, score = next(iter(unpaid.items()))
        warnings.append(
            f"The expected answer itself scores {score:g} on {len(unpaid)} of the {tried} rows that were tried, such "
            f"as row {row}, whether it is given bare, boxed, after #### or in <answer> tags. Check the answer column, "
            "and try a right response with `trimtab score`."
        )
    if failed:
        row, cause = next(iter(failed.items()))
        warnings.append(
            f"The reward failed on {len(failed)} of the {tried} rows that were tried. On row {row}: {cause}"
        )
    return warnings


async def _score_if_unpaid(pool: RewardPool, dataset: Dataset, row: int) -> float | None:
    """Return the best score of the row's own answer, or None as soon as the reward pays for some form of it."""
    best = -math.inf
    for text in answer_texts(dataset.answer(row)):
        nonsense, *scores = await pool.score(dataset, row, [NONSENSE, *(form.format(text) for form in FORMS)])
        if max(scores) > min(nonsense, 0):
            return None
        best = max(best, *scores)
    return best


def _answered(dataset: Dataset, count: int) -> list[int]:
    """Return the first row that has an answer, and then a random sample of the others."""
    rows = np.delete(np.arange(len(dataset)), dataset.unanswered)
    if not rows.size or not dataset.answer_column:
        return []
    others = np.random.default_rng(0).choice(rows[1:], min(count, len(rows)) - 1, replace=False)
    return [int(rows[0]), *others.tolist()]
