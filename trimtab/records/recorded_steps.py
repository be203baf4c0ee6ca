"""Reads a run's steps as typed records, in bounded memory for each step."""

import codecs
import random
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from controller.knobs import Knobs
from trimtab.errors import InputError
from trimtab.records.reading import numbered_records, summary_of_ended_run
from trimtab.records.record import BadRecord
from trimtab.records.step_record import StepRecord

WHOLE_BYTES = 16e6
"""About so much of a file is kept whole. That is thousands of steps, or a few million response lengths."""
OUTLINE = (
    *Knobs._fields,
    *("step", "time_s", "interval_s", "samplers", "kv_capacity_tokens", "collapsed", "rollbacks"),
    *("groups", "skipped_groups", "taught_groups", "updated", "grad_norm", "reward_mean"),
    *("learning_rate", "schedule_scale", "entropy", "kl_by_lag", "update_kl", "staleness_mean"),
    *("ess", "noise_signal", "noise_variance", "reward_gain", "reward_gain_error", "kl_from_start"),
)
"""The fields that every step keeps: its knobs, and what it learnt."""


def read_run(path: Path) -> tuple[dict[str, Any], list[StepRecord]]:
    """Returns the summary of a run that has ended, and its steps as `read_steps` gives them."""
    summary = summary_of_ended_run(path)
    steps = read_steps(path / "steps.jsonl")
    if not steps:
        raise InputError(f"{path / 'steps.jsonl'} has no rows")
    return summary, steps


def read_steps(path: Path) -> list[StepRecord]:
    """Every step of a `steps.jsonl`. In a large file, only the first and a random sample keep all of their fields."""
    share = WHOLE_BYTES / max(1, path.stat().st_size) if path.exists() else 1.0
    draws = random.Random(0)
    steps: list[StepRecord] = []
    for line, values in numbered_records(path, _loads):
        whole = not steps or draws.random() < share
        steps.append(_step(path, line, values, None if whole else OUTLINE))
    return steps


def iter_steps(path: Path, fields: Collection[str] | None = None) -> Iterator[StepRecord]:
    """Yields the steps of a `steps.jsonl` of any size, with these fields or else all."""
    for line, values in numbered_records(path, _loads):
        yield _step(path, line, values, fields)


def _loads(line: bytes) -> Any:
    """Faster than `json.loads`. It refuses half of a surrogate pair, so it can't read the records that hold text."""
    return from_json(line.removeprefix(codecs.BOM_UTF8))


def _step(path: Path, line: int, values: dict[str, Any], fields: Collection[str] | None) -> StepRecord:
    try:
        return StepRecord.from_json(values, fields)
    except BadRecord as error:
        raise InputError(f"{path} has a step that Trimtab didn't write: line {line} {error}") from None
