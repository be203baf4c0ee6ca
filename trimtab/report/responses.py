"""Chooses the responses that a page lets one search, from a run's `rollouts/`, and the prompts that changed most.

Only the numbers of every rollout are held in memory. Texts are read for those that are chosen.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from trimtab.records.run_folder import ROLLOUT_FILES, ROLLOUTS
from trimtab.report.run import Run
from trimtab.report.spacing import spaced
from trimtab.report.words import shortened

NUMBERS = ("step", "row", "held_out", "reward", "tokens")
CHARACTERS = {"prompt": 300, "response": 900}
FEWEST_A_STEP = 8
MOVERS = 8
"""How many prompts are listed for each direction."""
VISITS = 6
BATCH_ROWS = 1024

Indices = NDArray[np.intp]
Columns = dict[str, NDArray[Any]]


class Mover(NamedTuple):
    row: int
    held_out: bool
    prompt: str
    first_step: int
    first_reward: float
    last_step: int
    last_reward: float


class Responses(NamedTuple):
    kept: int
    shown: list[dict[str, Any]]
    """In the order of their steps. Each has `NUMBERS` and its texts."""
    movers: list[Mover]


def responses_of(run: Run, most: int) -> Responses | None:
    tables = dict(_numbers(run))
    if not tables:
        return None
    table = pa.concat_tables(tables.values())
    columns = {name: table[name].to_numpy() for name in NUMBERS}
    moved = _visits_of_movers(columns)
    typical = [_typical(visit, columns) for visits in moved for visit in visits]
    chosen = np.unique(np.concatenate([_of_each_step(columns, most), np.array(typical, np.intp)]))
    shown = dict(zip(chosen.tolist(), table.take(chosen).to_pylist(), strict=True))
    for index, texts in _texts({file: len(each) for file, each in tables.items()}, chosen):
        shown[index] |= texts
    movers = []
    for first, *_, last in moved:
        about = shown[_typical(first, columns)]
        ends = [(int(columns["step"][each[0]]), float(columns["reward"][each].mean())) for each in (first, last)]
        movers.append(Mover(about["row"], about["held_out"], about.get("prompt", ""), *ends[0], *ends[1]))
    whole = (each for each in shown.values() if "response" in each)
    return Responses(len(table), sorted(whole, key=lambda each: each["step"]), movers)


def _numbers(run: Run) -> Iterator[tuple[Path, pa.Table]]:
    for file in sorted((run.path / ROLLOUTS).glob(ROLLOUT_FILES)):
        try:
            with pq.ParquetFile(file) as content:
                yield file, content.read(list(NUMBERS)).select(NUMBERS)
        except (OSError, KeyError, pa.ArrowException):
            run.notes.append(f"{ROLLOUTS}/{file.name} could not be read.")


def _of_each_step(columns: Columns, most: int) -> Indices:
    """For evenly spaced steps: the best, the worst, the longest and the shortest response, and others at random."""
    kinds = columns["step"] * 2 + columns["held_out"]
    order = np.argsort(kinds, kind="stable")
    steps = np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)
    steps = [steps[index] for index in spaced(len(steps), most // FEWEST_A_STEP)]
    draws = np.random.default_rng(0)
    chosen = []
    for step in map(draws.permutation, steps):
        ends = [step[end(columns[name][step])] for name in ("reward", "tokens") for end in (np.argmax, np.argmin)]
        chosen += [*ends, *step[: most // len(steps) - len(ends)]]
    return np.array(chosen)


def _visits_of_movers(columns: Columns) -> list[list[Indices]]:
    """The prompts whose mean reward rose and fell most between their first and last steps, each with a few steps."""
    prompts = columns["row"] * 2 + columns["held_out"]
    order = np.lexsort((columns["step"], prompts))
    is_new_prompt = np.diff(prompts[order], prepend=-1) != 0
    starts = np.flatnonzero(is_new_prompt | (np.diff(columns["step"][order], prepend=-1) != 0))
    ends = np.append(starts[1:], len(order))
    means = np.add.reduceat(columns["reward"][order], starts) / (ends - starts)
    firsts = np.flatnonzero(is_new_prompt[starts])
    counts = np.diff(firsts, append=len(starts))
    changes = means[firsts + counts - 1] - means[firsts]
    ranked = np.argsort(-changes, kind="stable")
    gained, lost = ranked[changes[ranked] > 0][:MOVERS], ranked[changes[ranked] < 0][-MOVERS:]
    visits = ([firsts[each] + index for index in spaced(counts[each], VISITS)] for each in (*gained, *lost))
    return [[order[starts[visit] : ends[visit]] for visit in own] for own in visits]


def _typical(visit: Indices, columns: Columns) -> int:
    return int(visit[np.argsort(columns["reward"][visit])[len(visit) // 2]])


def _texts(rows_in: dict[Path, int], chosen: Indices) -> Iterator[tuple[int, dict[str, str]]]:
    """A live run's rollback may move a file away meanwhile, and its responses are then left out."""
    end = 0
    for file, rows in rows_in.items():
        start, end = end, end + rows
        if not _between(chosen, start, end).size:
            continue
        with contextlib.suppress(OSError, pa.ArrowException), pq.ParquetFile(file) as content:
            for batch in content.iter_batches(BATCH_ROWS, columns=list(CHARACTERS)):
                wanted = _between(chosen, start, start + len(batch))
                for index, texts in zip(wanted.tolist(), batch.take(wanted - start).to_pylist(), strict=True):
                    yield index, {name: shortened(text, CHARACTERS[name]) for name, text in texts.items()}
                start += len(batch)


def _between(ordered: Indices, start: int, end: int) -> Indices:
    return ordered[np.searchsorted(ordered, start) : np.searchsorted(ordered, end)]
