"""Reads one run folder, whether its run is still going, has ended or has crashed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from controller.model.fitting import Array
from trimtab.errors import InputError
from trimtab.report.records import Decision, Evaluation, Fault, Kind, Sample, Step, Summary, parse, problem, salvage
from trimtab.run_folder import FORMAT_VERSION, is_locked

TEXT_FILES = ("error.txt", "job.toml", "policy.toml")
TEXT_FILE_BYTES = 20_000


@dataclass(frozen=True)
class Run:
    name: str
    path: Path
    status: str
    """The status in `summary.json`, or else `live` or `crashed`."""
    summary: Summary | None
    steps: list[Step]
    """In order of step and of time."""
    decisions: list[Decision]
    samples: list[Sample]
    evaluations: list[Evaluation]
    faults: list[Fault]
    texts: dict[str, str]
    """The last `TEXT_FILE_BYTES` of each of `TEXT_FILES` that exists."""
    notes: list[str]
    """Notes on the lines that could not be read."""

    def column(self, field: str) -> Array:
        """The field's value at each step, with NaN where it is missing."""
        return np.array([getattr(step, field) for step in self.steps], dtype=float)

    def has(self, field: str) -> bool:
        return any(getattr(step, field) is not None for step in self.steps)

    @cached_property
    def simulated(self) -> bool:
        if self.summary and self.summary.simulated is not None:
            return self.summary.simulated
        return self.has("progress") if self.steps else "\ntarget_progress" in self.texts.get("job.toml", "")

    @cached_property
    def time_s(self) -> Array:
        return self.column("time_s")

    @cached_property
    def interval_s(self) -> Array:
        """Each step's duration, with NaN where the previous step's record is missing."""
        follows = np.diff(self.column("step"), prepend=0) <= 1
        return np.where(follows, np.diff(self.time_s, prepend=0), np.nan)

    @cached_property
    def groups(self) -> Array:
        """The groups in each step. A step takes every group that is due, which can be more than the batch size."""
        return np.array([step.groups or step.batch_groups for step in self.steps], dtype=float)

    @cached_property
    def changes(self) -> list[Decision]:
        return [decision for decision in self.decisions if decision.changed]

    @property
    def role_moves(self) -> int:
        if self.summary and self.summary.role_moves is not None:
            return self.summary.role_moves
        return sum("trainers" in change.changed for change in self.changes)

    @property
    def last_step(self) -> int:
        return self.steps[-1].step if self.steps else 0

    @property
    def elapsed_s(self) -> float:
        return self.steps[-1].time_s if self.steps else 0.0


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

    def read(file: str, kind: type[Kind]) -> list[Kind]:
        records, damage = salvage(path / file, kind)
        if damage and not records and kind is Step:
            raise InputError(f"{path / file} holds no step that Trimtab wrote: {damage[0]}")
        if damage:
            notes.append(f"{len(damage)} of the lines of {file} could not be read: {damage[0]}.")
        return records

    steps = _on_one_clock(_last_attempt(read("steps.jsonl", Step)))
    last = steps[-1].step if steps else 0  # a live run goes on writing while its files are read
    return Run(
        name=name,
        path=path,
        status="live" if live else summary.status if summary else "crashed",
        summary=summary,
        steps=steps,
        decisions=[one for one in _last_attempt(read("decisions.jsonl", Decision), repeats=True) if one.step <= last],
        samples=read("samples.jsonl", Sample),
        evaluations=_last_attempt(read("evals.jsonl", Evaluation)),
        faults=read("faults.jsonl", Fault),
        texts=texts,
        notes=notes,
    )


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


def _last_attempt(records: list[Kind], repeats: bool = False) -> list[Kind]:
    """Drops records of steps that were redone from a checkpoint. With `repeats`, a step may have several records."""
    kept: list[Kind] = []
    for record in records:
        if kept and kept[-1].step >= record.step + repeats:
            while kept and kept[-1].step >= record.step:
                kept.pop()
        kept.append(record)
    return kept


def _on_one_clock(steps: list[Step]) -> list[Step]:
    """Makes the steps' times increase: where the clock restarts, the time before the restart is added."""
    offset_s = last_s = 0.0
    for step in steps:
        if step.time_s + offset_s < last_s:
            offset_s = last_s
        last_s = step.time_s = step.time_s + offset_s
    return steps
