"""Writes files so that no reader sees half of one, and nothing that a user wrote is lost."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path

from trimtab.errors import InputError

SEAL = re.compile(rb"^# Checksum (\w+), by which Trimtab tells that this file is unedited\.\n", re.MULTILINE)


def write_whole(path: Path, content: bytes) -> None:
    """Replaces a file atomically. A reader sees the old content or the new, even if this process crashes."""
    draft = path.with_name(f".trimtab-{os.getpid()}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def keep_copy(path: Path) -> Path:
    """Copies `job.toml` to `job.1.toml`, or the next free number."""
    return Path(shutil.copy(path, name_for_a_copy(path)))


def name_for_a_copy(path: Path) -> Path:
    names = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
    return next(name for name in names if not name.exists())


def check_replaceable(out: Path, command: str, heading: str) -> None:
    """Refuses a file that can't be written, that doesn't start with the command's heading, or that was edited."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        existing = _content(out)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}") from error
    if existing and not existing.startswith(heading.encode()):
        raise InputError(f"{out} exists, and `trimtab {command}` didn't write it; choose another --out")
    if SEAL.search(existing) and not _is_unedited(existing):
        raise InputError(f"{out} has been edited since `trimtab {command}` wrote it; choose another --out")


def write_sealed(out: Path, text: str) -> None:
    """Writes a file with a checksum as its second line. An old file that may have been edited is kept as a copy."""
    heading, _, rest = text.partition("\n")
    seal = f"# Checksum {_checksum(text.encode())}, by which Trimtab tells that this file is unedited."
    try:
        if (existing := _content(out)) and not _is_unedited(existing):
            print(f"The old {out.name} is kept as {keep_copy(out)}.", file=sys.stderr)
        write_whole(out, f"{heading}\n{seal}\n{rest}".encode())
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}") from error


def _content(path: Path) -> bytes:
    """git may have changed a file's line ends, which is no edit."""
    return path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else b""


def _is_unedited(content: bytes) -> bool:
    seal = SEAL.search(content)
    return seal is not None and seal[1].decode() == _checksum(content.replace(seal[0], b"", 1))


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
