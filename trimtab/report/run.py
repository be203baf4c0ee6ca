"""Reads one run folder, whether its run is still going, has ended or has crashed."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from controller.model.fitting import Array
from trimtab.errors import InputError
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.lock import is_locked
from trimtab.records.reading import FORK, FORMAT_VERSION
from trimtab.report.records import (
    Evaluation,
    Fault,
    Fork,
    Kind,
    Resume,
    Sample,
    Summary,
    decision_from,
    parse,
    problem,
    salvage,
    step_from,
)
from trimtab.report.resumes import unrecorded_resumes
from trimtab.report.spacing import spaced
from trimtab.report.step_table import StepTable

TEXT_FILES = ("error.txt", "job.toml", "policy.toml")
TEXT_FILE_BYTES = 20_000
MOST_SAMPLE_STEPS = 8


class Hold(NamedTuple):
    """What a report needs of a decision that changed nothing, as most do."""

    step: int
    reason: str
    guard: str | None
    warning: str | None


Stepped = TypeVar("Stepped", bound=DecisionRecord | Hold | Evaluation)


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    status: str
    """The status in `summary.json`, or else `live` or `crashed`."""
    summary: Summary | None
    steps: StepTable
    decisions: list[DecisionRecord | Hold]
    samples: list[Sample]
    """Those of a few evenly spaced steps."""
    resumes: list[Resume]
    evaluations: list[Evaluation]
    faults: list[Fault]
    texts: dict[str, str]
    """The last `TEXT_FILE_BYTES` of each of `TEXT_FILES` that exists."""
    notes: list[str]
    """Notes on the lines that could not be read."""
    fork: Fork | None

    def column(self, field: str) -> Array:
        """The field's value at each step, with NaN where it is missing."""
        return self.steps.column(field)

    def has(self, field: str) -> bool:
        return bool(np.isfinite(self.column(field)).any())

    @cached_property
    def simulated(self) -> bool:
        if self.summary and self.summary.simulated is not None:
            return self.summary.simulated
        return self.has("progress") or "\ntarget_progress" in self.texts.get("job.toml", "")

    @cached_property
    def time_s(self) -> Array:
        """When each step ended. Where the clock restarts, the time before the restart is added."""
        recorded = self.column("time_s")
        restarts = np.diff(recorded, prepend=0) < 0
        return recorded + np.cumsum(np.where(restarts, np.roll(recorded, 1), 0))

    def time_of(self, steps: ArrayLike) -> Array:
        """When these steps ended."""
        return np.interp(np.asarray(steps, float), np.append(0, self.column("step")), np.append(0, self.time_s))

    @cached_property
    def interval_s(self) -> Array:
        """Each step's duration, with NaN where the previous step's record is missing."""
        follows = np.diff(self.column("step"), prepend=0) <= 1
        return np.where(follows, np.diff(self.time_s, prepend=0), np.nan)

    @cached_property
    def groups(self) -> Array:
        """The groups in each step. A step takes every group that is due, which can be more than the batch size."""
        return np.where(self.column("groups") > 0, self.column("groups"), self.column("batch_groups"))

    @cached_property
    def changes(self) -> list[DecisionRecord]:
        return [decision for decision in self.decisions if isinstance(decision, DecisionRecord)]

    @cached_property
    def holds(self) -> list[Hold]:
        return [decision for decision in self.decisions if isinstance(decision, Hold)]

    @property
    def reward_changes(self) -> list[int]:
        """The steps after which the training reward meant something else."""
        return [resume.step for resume in self.resumes if resume.changes_the_reward and resume.step is not None]

    @cached_property
    def warnings(self) -> list[str]:
        """What the run itself warned of. A run with no summary has left only the controller's warnings."""
        said = [*(self.summary.warnings if self.summary else ()), *filter(None, (d.warning for d in self.decisions))]
        sentences: dict[str, str] = {}
        for warning in said:
            sentences.setdefault(warning.lower().rstrip("."), f"{warning[:1].upper()}{warning[1:].rstrip('.')}.")
        return list(sentences.values())

    @property
    def role_moves(self) -> int:
        if self.summary and self.summary.role_moves is not None:
            return self.summary.role_moves
        return sum("trainers" in change.changes for change in self.changes)

    @property
    def last_step(self) -> int:
        return int(self.column("step")[-1]) if self.steps else 0

    @property
    def elapsed_s(self) -> float:
        return float(self.time_s[-1]) if self.steps else 0.0


def load_runs(folders: Sequence[Path]) -> list[Run]:
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))  # noqa: PTH100 (keeps symlinks)
    return [load_run(path, _name(path, paths)) for path in paths]


def load_run(path: Path, name: str) -> Run:
    notes: list[str] = []
    try:
        _check_is_run(path)
        # Check the lock first, so that a run that ends between the two checks isn't mistaken for a crash.
        # Ignore a live run's summary: a resumed run may still have the summary of its last attempt.
        live = is_locked(path)
        summary = None if live else _summary(path / "summary.json", notes)
        texts = {file: _end_of(path / file) for file in TEXT_FILES if (path / file).is_file()}
    except OSError as error:
        raise InputError(f"can't read {error.filename or path}: {error.strerror}") from error

    def read(file: str, check: Callable[[Any], Kind]) -> Iterator[Kind]:
        damage: list[str] = []
        yield from salvage(path / file, check, damage)
        if damage and check is step_from and not steps:
            raise InputError(f"{path / file} holds no step that Trimtab wrote: {damage[0]}")
        if damage:
            notes.append(f"{len(damage)} of the lines of {file} could not be read: {damage[0]}.")

    steps = StepTable()
    for step in read("steps.jsonl", step_from):
        steps.add(step)
    last = steps.latest[-1].step if steps else 0  # a live run goes on writing while its files are read
    decisions = _last_attempt(map(_change_or_hold, read("decisions.jsonl", decision_from)), repeats=True)
    shown = _evenly_spaced({sample.step for sample in read("samples.jsonl", Sample.model_validate)})
    evaluations = (
        each.model_copy(update={"number": n}) for n, each in enumerate(read("evals.jsonl", Evaluation.model_validate))
    )
    resumes = list(read("resumes.jsonl", Resume.model_validate))
    status = "live" if live else "crashed"
    if summary:
        status = summary.status
    return Run(
        name=name,
        path=path,
        status=status,
        summary=summary,
        steps=steps,
        decisions=[decision for decision in decisions if decision.step <= last],
        samples=[
            sample for sample in salvage(path / "samples.jsonl", Sample.model_validate, []) if sample.step in shown
        ],
        resumes=[*unrecorded_resumes(path, resumes), *resumes],
        evaluations=_last_attempt(evaluations),
        faults=list(read("faults.jsonl", Fault.model_validate)),
        texts=texts,
        notes=notes,
        fork=next(read(FORK, Fork.model_validate), None),
    )


def _change_or_hold(decision: DecisionRecord) -> DecisionRecord | Hold:
    return decision if decision.changes else Hold(decision.step, decision.reason, decision.guard, decision.warning)


def _evenly_spaced(steps: set[int]) -> set[int]:
    ordered = sorted(steps)
    return {ordered[index] for index in spaced(len(ordered), MOST_SAMPLE_STEPS)}


def _name(path: Path, paths: Sequence[Path]) -> str:
    """The shortest suffix of `path` that tells it from the other paths."""
    depth = 1
    while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other in paths):
        depth += 1
    return str(Path(*path.parts[-depth:]))


def _check_is_run(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path} is a file; give the run's folder" if path.exists() else f"there is no folder {path}")
    if not (path / "steps.jsonl").exists() and not (path / "summary.json").exists():
        inner = min(path.glob("*/steps.jsonl"), default=None)
        hint = f" (did you mean {inner.parent}?)" if inner else ""
        raise InputError(f"{path} is not a run folder: it has no steps.jsonl{hint}")


def _summary(path: Path, notes: list[str]) -> Summary | None:
    if not path.exists():
        return None
    try:
        values = parse(path.read_bytes())
        if isinstance(values, dict) and (version := values.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"{path} has format_version {version!r}; upgrade Trimtab to read it")
        return Summary.model_validate(values)
    except (ValueError, RecursionError) as error:
        notes.append(f"summary.json {problem(error)}, so how the run ended is unknown.")
        return None


def _end_of(path: Path) -> str:
    return path.read_bytes()[-TEXT_FILE_BYTES:].decode(errors="replace")


def _last_attempt(records: Iterable[Stepped], repeats: bool = False) -> list[Stepped]:
    """Drops records of steps that were redone from a checkpoint. With `repeats`, a step may have several records."""
    kept: list[Stepped] = []
    for record in records:
        first_undone = record.step + 1 if repeats else record.step
        if kept and kept[-1].step >= first_undone:
            while kept and kept[-1].step >= record.step:
                kept.pop()
        kept.append(record)
    return kept
