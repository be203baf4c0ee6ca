"""Writes the tuned policy's file."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from controller.policy import Policy
from trimtab.errors import InputError
from trimtab.files import write_whole
from trimtab.inputs.settings import as_toml

HEADING = "# Written by `trimtab tune`."


def check_writable(out: Path) -> None:
    """Checks before the search that `out` can be written. Only a file that `tune` wrote may be replaced."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        existing = out.read_bytes() if out.exists() else b""
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}") from error
    if existing and not existing.startswith(HEADING.encode()):
        raise InputError(f"{out} exists, and `trimtab tune` didn't write it; choose another --out")


def write_policy(out: Path, policy: Policy, study: str, trials: int, sources: Sequence[Path], finding: str) -> None:
    notes = [f"Study: {study}; {trials} trials.", *(f"Source: {source}" for source in sources), finding]
    # A line break in a file's name would otherwise end the comment.
    comments = "".join(f"# {note if note.isprintable() else json.dumps(note)}\n" for note in notes)
    write_whole(out, f"{HEADING}\n{comments}{as_toml(policy, commented=True)}".encode())
