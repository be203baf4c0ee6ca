"""Writes the tuned policy's file."""

import json
from collections.abc import Sequence
from pathlib import Path

from controller.policy import Policy
from trimtab.config.settings import as_toml
from trimtab.records.files import check_replaceable, write_sealed

HEADING = "# Written by `trimtab tune`."


def check_writable(out: Path) -> None:
    """Checks before the search that `out` can be written. Only an unedited file from `tune` may be replaced."""
    check_replaceable(out, "tune", HEADING)


def write_policy(
    out: Path, policy: Policy, study: str | None, trials: int, sources: Sequence[Path], finding: str
) -> None:
    notes = [f"Study: {study}; {trials} trials."] if study else []
    notes += [*(f"Source: {source}" for source in sources), finding]
    # A line break in a file's name would otherwise end the comment.
    comments = "".join(f"# {note if note.isprintable() else json.dumps(note)}\n" for note in notes)
    write_sealed(out, f"{HEADING}\n{comments}{as_toml(policy, commented=True)}")
