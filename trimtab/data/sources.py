"""Tells a file, a folder and a hub name apart, and gives the rows of each."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path

from trimtab.data.columns import Row
from trimtab.data.hub import hub_rows
from trimtab.data.size_limits import PROMPT_DATA
from trimtab.data.tables import SUFFIXES, stream_rows
from trimtab.errors import InputError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
FILE_ENDINGS = [suffix[1:] for suffix in SUFFIXES] + ["arrow", "gz", "txt", "xlsx", "zip", "zst"]


def resolve_source(given: str, base: Path) -> str:
    """Makes a path absolute, and leaves a hub name as it is. Anything that may be a mistyped file counts as a path."""
    try:
        path = base / Path(given).expanduser()
        if _is_hub_name(given) and not path.parent.is_dir():
            return given
        # Resolve only the folder. A file in the hub's cache links to a file with no extension to tell its format.
        return str(path.parent.resolve() / path.name)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{given!r:.200} is not a usable path: {error}") from error


def source_rows(source: str, subset: str | None, split: str | None) -> Iterator[Row]:
    path = Path(source)
    try:
        if _is_hub_name(source) or path.is_dir():
            return hub_rows(source, subset, split)
        if not path.suffix and not path.exists():
            raise InputError(f"there is no file or folder {path}; a Hugging Face dataset is named as OWNER/NAME")
        rows = stream_rows(path, PROMPT_DATA)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    if subset or split:
        raise InputError(f"{path} is a single file, which has no {'subsets' if subset else 'splits'} to choose from")
    return rows


def _is_hub_name(given: str) -> bool:
    """A hub name is `OWNER/NAME`. One that ends like a file is a path, so a mistyped file sends the hub no request."""
    ending = Path(given).suffix[1:].lower()
    like_a_file = ending.isalpha() and difflib.get_close_matches(ending, FILE_ENDINGS)
    return bool(HUB_NAME.fullmatch(given)) and not like_a_file
