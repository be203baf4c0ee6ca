"""Finds the policies and examples that ship with Trimtab."""

import shutil
from pathlib import Path

from trimtab.errors import InputError


def shipped_folder(kind: str) -> Path:
    """The folder of shipped files of this kind: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    in_wheel = package / "shipped" / kind
    return in_wheel if in_wheel.is_dir() else package.parent / kind


def file_or_shipped(given: str, kind: str, base: Path = Path()) -> Path:
    """The user's file at `base / given` if it exists, and otherwise the shipped file of that name."""
    shipped = {path.stem: path for path in shipped_folder(kind).glob("*.toml")}
    if (base / given).is_file():
        return base / given
    if given in shipped:
        return shipped[given]
    raise InputError(f"{given!r} is neither a file nor one of the shipped {kind}: {', '.join(sorted(shipped))}")


def write_example(name: str, folder: Path) -> None:
    examples = {job.parent.name: job.parent for job in shipped_folder("examples").glob("*/job.toml")}
    if name not in examples:
        raise InputError(f"there is no example {name!r}; choose from {', '.join(sorted(examples))}")
    skipped = ("__pycache__", "runs")
    taken = [one.name for one in examples[name].iterdir() if one.name not in skipped and (folder / one.name).exists()]
    if taken:
        raise InputError(f"{folder} already has {', '.join(sorted(taken))}; choose another folder")
    try:
        shutil.copytree(examples[name], folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(*skipped))
    except OSError as error:
        raise InputError(f"can't write to {folder}: {error}") from error
