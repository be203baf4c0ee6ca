"""Replaces and removes the folders of models and checkpoints, and never deletes a file that Trimtab didn't write."""

import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection
from itertools import count
from pathlib import Path
from typing import Any

DRAFT = re.compile(r"\.trimtab-[0-9a-f]{16}\.part")
MANIFEST = ".trimtab.json"
"""In a model's folder, this has the model's step and a stamp of each file as it was written."""
FOR_ITS_SCORE = ".kept-while-best"
STAMPED_BYTES = 2**20
MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d{5})?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json"
    r"|tokenizer\.json|chat_template\.jinja"
)
"""The files of a model's folder that has no manifest."""


def new_draft(parent: Path) -> Path:
    """Return a name that no user would choose, for a folder that is being written or deleted."""
    return parent / f".trimtab-{secrets.token_hex(8)}.part"


def sweep(parent: Path) -> None:
    """Delete the drafts in a folder."""
    for path in list(parent.glob("*.part")):
        if DRAFT.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """For a file that is never changed in place, so that two folders can share it."""
    try:
        os.link(source, target)
    except OSError:  # another file system, or a network one that has no hard links
        shutil.copy2(source, target)


def rename_aside(folder: Path, why: str) -> Path:
    return folder.rename(name_aside(folder, why))


def name_aside(folder: Path, why: str) -> Path:
    names = (folder.with_name(f"{folder.name}.{why}-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def retire(folder: Path, own: Collection[str]) -> Path | None:
    """Free a folder's name at once, and leave its files for `sweep`. If it has any that aren't `own`, those stay in a
    folder beside it, which is returned. A link counts as the user's, with all that it leads to."""
    if folder.is_symlink():
        return rename_aside(folder, "kept")
    names = _files_in(folder)
    if all(name in own for name in names):
        folder.rename(new_draft(folder.parent))
        return None
    aside = rename_aside(folder, "kept")
    for name in names:
        if name in own:
            (aside / name).unlink()
    return aside


def retire_model(folder: Path) -> Path | None:
    stamps = _manifest(folder).get("files")
    names = _files_in(folder)
    if stamps is None:
        own = [name for name in names if MODEL_FILE.fullmatch(name)]
    else:
        own = [name for name in names if name in stamps and stamps[name] == _stamp(folder / name)]
    return retire(folder, [*own, MANIFEST, FOR_ITS_SCORE])


def write_manifest(folder: Path, step: int) -> None:
    stamps = {name: _stamp(folder / name) for name in _files_in(folder)}
    (folder / MANIFEST).write_text(json.dumps({"step": step, "files": stamps}))


def step_of_model(folder: Path) -> int | None:
    return _manifest(folder).get("step")


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def _stamp(file: Path) -> str | None:
    """The size and a hash of the head, which tell an edited config or other weights without reading gigabytes."""
    if file.is_symlink():
        return None
    with file.open("rb") as content:
        return f"{file.stat().st_size}-{hashlib.sha256(content.read(STAMPED_BYTES)).hexdigest()[:16]}"
