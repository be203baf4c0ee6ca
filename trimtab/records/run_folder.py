"""Writes and reads the folder of a live or simulated run: its settings, records, summary and lock."""

import contextlib
import fcntl
import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from itertools import count, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from pydantic import BaseModel

from trimtab.config.settings import as_toml
from trimtab.data.size_limits import WHOLE_TABLE
from trimtab.data.text import read_text
from trimtab.errors import InputError, RunError
from trimtab.records.files import name_for_a_copy, write_whole

FORMAT_VERSION = 1
REWOUND = ("steps", "decisions", "samples", "evals", "resumes")
ENDINGS = ("summary.json", "error.txt")
"""The files that say how a run ended, which a run that goes on must not have."""
UPDATED = b'"updated": true'
FIRST_GROUPS = 64
LOCK_WAIT_S = 1.0  # `trimtab report` takes the lock for an instant, to see whether the run is live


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

    def step(self, record: dict[str, Any]) -> None:
        self.append("steps", record)

    def decision(self, record: dict[str, Any]) -> None:
        self.append("decisions", record)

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


def lock(path: Path) -> contextlib.ExitStack:
    """Takes an flock on the folder's `lock` file, until the result is closed or the process ends. The file stays."""
    from filelock import FileLock, Timeout

    release = contextlib.ExitStack()
    try:
        release.enter_context(FileLock(path / "lock", LOCK_WAIT_S, thread_local=False, preserve_lock_file=True))
    except Timeout:
        raise InputError(f"another run is using {path}; stop it first, or choose another folder with --out") from None
    except OSError as error:
        raise InputError(f"can't lock {path}: {error.strerror}") from error
    return release


def is_locked(path: Path) -> bool:
    """Says whether a run is using the folder. A run holds its lock until its process ends, however it ends."""
    try:
        with (path / "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def read_run(
    path: Path, read_steps: Callable[[Path], list[dict[str, Any]]] | None = None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the summary and the steps of a run that has ended. If a crash tore or lost the summary, it is empty."""
    if not (path / "steps.jsonl").is_file():
        raise InputError(f"{path} is not the folder of a run: it has no steps.jsonl")
    if not (path / "summary.json").is_file() and is_locked(path):
        raise InputError(f"{path} is not the folder of a run that has ended: it is still going")
    summary = read_summary(path)
    if summary and summary.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {summary.get('format_version')!r}; upgrade Trimtab to read it")
    if not (steps := (read_steps or read_records)(path / "steps.jsonl")):
        raise InputError(f"{path / 'steps.jsonl'} has no rows")
    return summary, steps


def read_summary(path: Path) -> dict[str, Any]:
    """Returns a run's summary, or nothing if it is missing or torn."""
    try:
        return dict(json.loads(read_text(path / "summary.json")))
    except (InputError, ValueError, TypeError, RecursionError):
        return {}


def iter_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the records of a file of any size, which may be missing or still growing. A torn last line is left out."""
    torn: InputError | None = None
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                if torn:
                    raise torn
                if (record := _parse(line)) is not None:
                    yield record
                elif line.endswith(b"\n"):
                    torn = InputError(f"can't read {path}: line {number} is not a JSON object")
                else:
                    return  # the rest of this line may be written before the next read
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"can't read {path}: {error}") from error


def read_records(path: Path) -> list[dict[str, Any]]:
    """Reads a whole record file into memory. For the steps of a long run, use `iter_records`."""
    if path.exists():
        WHOLE_TABLE.check(path, size_bytes=path.stat().st_size)
    return list(iter_records(path))


class Since(NamedTuple):
    """Where the scores begin that may be compared with a run's latest. A resume can change how they are measured."""

    step: int = 0
    """Training rewards are comparable after this step."""
    evals: int = 0
    """How many records of `evals.jsonl` to leave out."""
    any_step: int = 0
    """The step of the latest change to either."""


def comparable_since(run: Path) -> Since:
    since = Since()
    for resume in iter_records(run / "resumes.jsonl"):
        if not resume["comparable"]:
            step = since.step if resume.get("training_comparable") else resume["step"]
            evals = since.evals if resume.get("held_out_comparable") else resume.get("evals", 0)
            since = Since(step, evals, resume["step"])
    return since


def comparable_evals(run: Path) -> list[dict[str, Any]]:
    """Returns the evaluations that have a score, and that were made in the same way as the latest."""
    records = islice(iter_records(run / "evals.jsonl"), comparable_since(run).evals, None)
    return [record for record in records if record["reward_mean"] is not None]


def first_reward(run: Path) -> float | None:
    """Returns the mean reward of the starting weights: that of the first steps, whose groups those weights all began.

    A longer window would have less noise, but would count what the model had learnt by its end.
    """
    start, total, groups = comparable_since(run).step, 0.0, 0
    for record in iter_records(run / "steps.jsonl"):
        if record["step"] <= start or record.get("reward_mean") is None:
            continue
        oldest_lag = record["step"] - 1 - start
        if groups and (groups >= FIRST_GROUPS or (record.get("staleness_mean") or 0) < oldest_lag):
            break
        weight = record.get("groups") or 1
        total += weight * record["reward_mean"]
        groups += weight
    return total / groups if groups else None


def _write_summary(path: Path, summary: dict[str, Any]) -> dict[str, Any]:
    summary = {"format_version": FORMAT_VERSION, **summary, "run_folder": str(path)}
    try:
        write_whole(path / "summary.json", f"{json.dumps(summary, indent=2)}\n".encode())
    except OSError as error:
        return {"error": f"can't write summary.json in {path}: {error.strerror}", **summary, "status": "failed"}
    return summary


def _end_of_records(file: BinaryIO, size: int | None) -> int:
    """Returns where the last whole line of the file's first `size` bytes ends. A torn one may have a line end too."""
    if not os.fstat(file.fileno()).st_size:
        return 0
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        end = content.rfind(b"\n", 0, len(content) if size is None else size) + 1
        start = content.rfind(b"\n", 0, max(0, end - 1)) + 1
        return start if _parse(content[start:end]) is None else end


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
