"""Writes the folder of a live or simulated run, and takes its records back to a checkpoint."""

import contextlib
import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from pydantic import BaseModel

from trimtab.config.settings import as_toml
from trimtab.errors import InputError, RunError
from trimtab.records.decision_record import DecisionRecord
from trimtab.records.files import name_for_a_copy, write_whole
from trimtab.records.lock import lock
from trimtab.records.reading import FORMAT_VERSION, iter_records, parse_record
from trimtab.records.step_record import StepRecord

ROLLOUTS = "rollouts"
"""The folder of Parquet files. The records of this name list them, so a file is there for as long as its record is."""
ROLLOUT_FILES = "step-*-*.parquet"
REWOUND = ("steps", "decisions", "samples", "evals", "resumes", ROLLOUTS)
ENDINGS = ("summary.json", "error.txt")
"""The files that say how a run ended, which a run that goes on must not have."""
UPDATED = b'"updated": true'
LEARNING_FIGURES = (
    *("reward_gain_sum", "reward_gain_sum_error", "reward_gain_steps", "reward_gain_bridged"),
    "kl_from_start",
)
"""The fields of the last step that every summary repeats."""


def choose_folder(out: Path | None, name: str) -> Path:
    """Returns `out`, or else a new folder under `runs/`. It refuses a folder that isn't empty."""
    if out is None:
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        out = next(path for path in map(Path("runs").joinpath, names) if not path.exists())
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        hint = ", or continue its run with --resume" if (out / "logs").is_dir() else ""
        raise InputError(f"{out} already exists and is not an empty folder; choose another with --out{hint}")
    return out.resolve()


class RunFolder:
    """Writes one run's files. It locks the folder, so that only one process at a time can do so.

    Until its first record is written or rewound, a resume can still be withdrawn, which leaves the folder as it was.
    """

    def __init__(self, path: Path, job: BaseModel, policy: BaseModel, resume: bool = False) -> None:
        self.path = path
        self._files: dict[str, TextIO] = {}
        self._may_withdraw = resume
        self._earlier: dict[Path, Path] = {}
        """Where the earlier version of each file is."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = lock(path)
            for name in ("steps", "decisions"):
                (path / f"{name}.jsonl").open("a" if resume else "x").close()
            self._replace_settings("job.toml", as_toml(job))
            self._replace_settings("policy.toml", as_toml(policy, commented=True))
            for name in ENDINGS:
                with contextlib.suppress(FileNotFoundError):
                    self._earlier[path / name] = (path / name).replace(path / f".trimtab-earlier-{name}")
        except OSError as error:
            self._put_back()
            raise InputError(f"can't start a run in {path}: {error.strerror}") from error

    def withdraw(self) -> bool:
        """Gives up a resume that has been refused. Returns False if it is too late, and the run must be closed."""
        if self._may_withdraw:
            self._put_back()
            self._lock.close()
        return self._may_withdraw

    def step(self, record: StepRecord) -> None:
        self.append("steps", record.to_json())

    def decision(self, record: DecisionRecord) -> None:
        self.append("decisions", record.to_json())

    def append(self, name: str, record: dict[str, Any]) -> None:
        """Adds a record to `name`.jsonl. NaN and infinity are written as null, because JSON has neither."""
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
        with self._writing(name):
            if name not in self._files:
                self._files[name] = (self.path / f"{name}.jsonl").open("a", buffering=1)
            self._files[name].write(json.dumps(finite, default=str) + "\n")

    def mark(self) -> dict[str, int]:
        """Flushes the record files to disk and returns their sizes, which a checkpoint stores for `rewind`."""
        self._settle()
        for file in self._files.values():
            os.fsync(file.fileno())
        return {name: path.stat().st_size for name in REWOUND if (path := self.path / f"{name}.jsonl").exists()}

    def rewind(self, mark: Mapping[str, int]) -> None:
        """Cuts the record files back to a checkpoint. Later records describe lost weights, and move to `logs/`."""
        for name in REWOUND:
            with self._writing(name):
                self._cut(name, mark.get(name, 0))
        self._move_rollouts()

    def mark_undone(self) -> dict[str, int]:
        """Returns where in `logs/` the next `rewind` will put each file's records."""
        self._settle()
        return {name: path.stat().st_size for name in REWOUND if (path := self._undone(name)).exists()}

    def bring_back(self, undone_mark: Mapping[str, int], mark: Mapping[str, int]) -> None:
        """Reverses the `rewind` that followed a `mark_undone`, as far as a checkpoint's `mark`."""
        for name in REWOUND:
            if not self._undone(name).exists():
                continue
            with self._writing(name), self._undone(name).open("rb") as undone:
                undone.seek(undone_mark.get(name, 0))
                with (self.path / f"{name}.jsonl").open("ab") as records:
                    while records.tell() < mark.get(name, 0) and (line := undone.readline()):
                        records.write(line)
        self._move_rollouts()

    def keep_first(self, name: str, records: int) -> None:
        """Moves all but so many of a file's records to `logs/`."""
        with self._writing(name), contextlib.suppress(FileNotFoundError):
            with (self.path / f"{name}.jsonl").open("rb") as lines:
                size = sum(map(len, islice(lines, records)))
            self._cut(name, size)

    def count_updates(self) -> int:
        """Counts the recorded steps whose update was applied. Searching the text is far faster than parsing it."""
        with (self.path / "steps.jsonl").open("rb") as steps:
            return sum(UPDATED in line for line in steps)

    def close(self, summary: dict[str, Any]) -> dict[str, Any]:
        for file in self._files.values():
            with contextlib.suppress(OSError):  # `append` has already reported the failed write
                file.close()
        summary = _write_summary(self.path, summary)
        self._forget_ending()
        self._lock.close()
        return summary

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            self._settle()
            yield
        except OSError as error:
            raise RunError(f"can't write {name}.jsonl in {self.path}: {error.strerror}") from error

    def _settle(self) -> None:
        """Makes a resume final, and drops the torn lines that a crash may have left."""
        if self._may_withdraw:
            self._may_withdraw = False
            self._forget_ending()
            for name in (*REWOUND, "faults", "rollbacks"):
                self._cut(name, None)

    def _move_rollouts(self) -> None:
        """Leaves in `rollouts/` the files that the records list. Trimtab's others move to `logs/`."""
        listed = {record["file"] for record in iter_records(self.path / f"{ROLLOUTS}.jsonl")}
        kept, undone = self.path / ROLLOUTS, self.path / "logs" / f"undone-{ROLLOUTS}"
        with self._writing(ROLLOUTS):
            for file in [*kept.glob(ROLLOUT_FILES), *undone.glob(ROLLOUT_FILES)]:
                if (folder := kept if file.name in listed else undone) != file.parent:
                    folder.mkdir(parents=True, exist_ok=True)
                    file.rename(folder / file.name)

    def _forget_ending(self) -> None:
        for name in ENDINGS:
            if earlier := self._earlier.pop(self.path / name, None):
                earlier.unlink(missing_ok=True)

    def _put_back(self) -> None:
        """Only renames files, which works on a full disk."""
        for path, earlier in self._earlier.items():
            earlier.replace(path)

    def _undone(self, name: str) -> Path:
        return self.path / "logs" / f"undone-{name}.jsonl"

    def _cut(self, name: str, size: int | None) -> None:
        """Shortens a record file to `size`, and then to its last whole record, so that the next one starts a line."""
        if not (file := self.path / f"{name}.jsonl").exists():
            return
        with file.open("r+b") as records:
            if (end := _end_of_records(records, size)) < file.stat().st_size:
                if name in self._files:
                    self._files.pop(name).close()
                (self.path / "logs").mkdir(exist_ok=True)
                with self._undone(name).open("ab") as undone:
                    records.seek(end)
                    undone.writelines(line.rstrip(b"\n") + b"\n" for line in records)
                records.truncate(end)

    def _replace_settings(self, name: str, text: str) -> None:
        """Writes a settings file. If a resumed run changes it, the old one is kept as `job.1.toml` and so on."""
        path = self.path / name
        if path.exists() and path.read_bytes() != text.encode():
            self._earlier[path] = path.rename(name_for_a_copy(path))
        write_whole(path, text.encode())


def close_abandoned(path: Path, error: str) -> None:
    """Writes the summary of a run whose driver has died, unless a resume has taken the folder already."""
    with contextlib.suppress(InputError, OSError):
        if (path / "steps.jsonl").exists():
            with lock(path), (path / "steps.jsonl").open("rb") as steps:
                updated = [UPDATED in line for line in steps if line.endswith(b"\n")]
                figures = {"steps": len(updated), "updates": sum(updated), "warnings": []}
                _write_summary(path, {"status": "failed", "simulated": False, **figures, "error": error})


def _write_summary(path: Path, summary: dict[str, Any]) -> dict[str, Any]:
    summary = {"format_version": FORMAT_VERSION, **summary, **_learning_figures(path), "run_folder": str(path)}
    try:
        write_whole(path / "summary.json", f"{json.dumps(summary, indent=2)}\n".encode())
    except OSError as error:
        return {"error": f"can't write summary.json in {path}: {error.strerror}", **summary, "status": "failed"}
    return summary


def _learning_figures(path: Path) -> dict[str, Any]:
    """The summed gain, and how far the model has moved, at the last step. A figure that it lacks is None."""
    last = None
    with contextlib.suppress(OSError), (path / "steps.jsonl").open("rb") as file:
        if end := _end_of_records(file, None):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                last = parse_record(content[content.rfind(b"\n", 0, end - 1) + 1 : end])
    return {field: (last or {}).get(field) for field in LEARNING_FIGURES}


def _end_of_records(file: BinaryIO, size: int | None) -> int:
    """Returns where the last whole line of the file's first `size` bytes ends. A torn one may have a line end too."""
    if not os.fstat(file.fileno()).st_size:
        return 0
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n", 0, len(content) if size is None else size) + 1
        start = content.rfind(b"\n", 0, max(0, end - 1)) + 1
        return start if parse_record(content[start:end]) is None else end
