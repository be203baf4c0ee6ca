"""Writes and reads the folder of a live or simulated run: its settings, records, summary and lock."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Mapping
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from pydantic import BaseModel

from trimtab.errors import InputError, RunError
from trimtab.files import write_whole
from trimtab.inputs.settings import as_toml
from trimtab.inputs.tables import read_rows

FORMAT_VERSION = 1
REWOUND = ("steps", "decisions", "samples", "evals")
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
    """Writes one run's files. It locks the folder, so that only one process at a time can do so."""

    def __init__(self, path: Path, job: BaseModel, policy: BaseModel, resume: bool = False) -> None:
        self.path = path
        self._files: dict[str, TextIO] = {}
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = lock(path)
            for name in ("steps", "decisions"):
                self._files[name] = (path / f"{name}.jsonl").open("a" if resume else "x", buffering=1)
            (path / "summary.json").unlink(missing_ok=True)
            self._replace_settings("job.toml", as_toml(job))
            self._replace_settings("policy.toml", as_toml(policy, commented=True))
        except OSError as error:
            raise InputError(f"can't start a run in {path}: {error.strerror}") from error

    def step(self, record: dict[str, Any]) -> None:
        self.append("steps", record)

    def decision(self, record: dict[str, Any]) -> None:
        self.append("decisions", record)

    def append(self, name: str, record: dict[str, Any]) -> None:
        """Adds a record to `name`.jsonl. NaN and infinity are written as null, because JSON has neither."""
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()}
        try:
            if name not in self._files:
                self._files[name] = (self.path / f"{name}.jsonl").open("a", buffering=1)
            self._files[name].write(json.dumps(finite, default=str) + "\n")
        except OSError as error:
            raise RunError(f"can't write {name}.jsonl in {self.path}: {error.strerror}") from error

    def mark(self) -> dict[str, int]:
        """Flushes the record files to disk and returns their sizes, which a checkpoint stores for `rewind`."""
        for file in self._files.values():
            os.fsync(file.fileno())
        return {name: path.stat().st_size for name in REWOUND if (path := self.path / f"{name}.jsonl").exists()}

    def rewind(self, mark: Mapping[str, int]) -> None:
        """Cuts the record files back to a checkpoint. Later records describe lost weights, and move to `logs/`."""
        for name in REWOUND:
            if (file := self.path / f"{name}.jsonl").exists() and file.stat().st_size > mark.get(name, 0):
                if name in self._files:
                    self._files.pop(name).close()
                with file.open("r+b") as records, (self.path / "logs" / f"undone-{name}.jsonl").open("ab") as undone:
                    records.seek(mark.get(name, 0))
                    shutil.copyfileobj(records, undone)
                    records.truncate(mark.get(name, 0))

    def close(self, summary: dict[str, Any]) -> dict[str, Any]:
        summary = {"format_version": FORMAT_VERSION, **summary, "run_folder": str(self.path)}
        for file in self._files.values():
            with contextlib.suppress(OSError):  # `append` has already reported the failed write
                file.close()
        try:
            write_whole(self.path / "summary.json", f"{json.dumps(summary, indent=2)}\n".encode())
        except OSError as error:
            summary = {"error": f"can't write summary.json in {self.path}: {error.strerror}", **summary}
            summary["status"] = "failed"
        self._lock.close()
        return summary

    def _replace_settings(self, name: str, text: str) -> None:
        """Writes a settings file. If a resumed run changes it, the old one is kept as `job.1.toml` and so on."""
        path = self.path / name
        if path.exists() and path.read_bytes() != text.encode():
            kept = (path.with_suffix(f".{number}.toml") for number in count(1))
            shutil.copy(path, next(each for each in kept if not each.exists()))
        write_whole(path, text.encode())


def lock(path: Path) -> contextlib.ExitStack:
    """Takes an flock on the folder's `lock` file, until the result is closed or the process ends. The file stays."""
    from filelock import FileLock, Timeout

    release = contextlib.ExitStack()
    try:
        release.enter_context(FileLock(path / "lock", LOCK_WAIT_S, thread_local=False, preserve_lock_file=True))
    except Timeout:
        raise InputError(f"another run is using {path}; stop it first, or choose another folder with --out") from None
    return release


def read_run(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the summary and the steps of a run that has ended."""
    if not (path / "summary.json").is_file():
        raise InputError(f"{path} is not the folder of a run that has ended: it has no summary.json")
    (summary, *_) = read_rows(path / "summary.json")
    if summary.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {summary.get('format_version')!r}; upgrade Trimtab to read it")
    return summary, read_rows(path / "steps.jsonl")


def read_records(path: Path) -> list[dict[str, Any]]:
    """Reads the complete lines of a record file, which may be missing or still growing."""
    if not path.exists():
        return []
    try:
        with path.open("rb") as file:
            return [json.loads(line) for line in file if line.endswith(b"\n") and line.strip()]
    except (OSError, ValueError) as error:
        raise InputError(f"can't read {path}: {error}") from error
