"""Reads another framework's settings from a YAML file, or from the head of verl's log."""

import ast
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from trimtab.advise.lines import LogFile
from trimtab.data.size_limits import MAX_DEPTH, MAX_SETTINGS_BYTES, too_deep, too_large
from trimtab.data.text import read_text
from trimtab.errors import InputError

PRINTED_START = "{'actor_rollout_ref':"
"""verl pretty-prints its config with sorted keys, so it begins with this one."""
TIMESTAMP = re.compile(r"^\d{4}-\d\d-\d\d[T ][\d:.,]+Z? ")
BEFORE_VERLS_YAML = re.compile(r"\A(?:(?![a-z_][\w.]*:\s).*\n)++(?=[\s\S]*^actor_rollout_ref:)", re.MULTILINE)
"""vLLM logs to stdout when it is imported, and so into the file that `--cfg job` writes."""
HEAD_LINES = 20_000
MOST_SETTINGS = 20_000
"""YAML's aliases can make far more settings than a file has bytes."""


def read_flat(path: Path) -> dict[str, Any]:
    """Return each setting under its dotted name."""
    tree = _printed_config(path) or _yaml(path)
    flat = list(islice(_leaves(tree, (), path), MOST_SETTINGS + 1))
    if len(flat) > MOST_SETTINGS:
        raise InputError(f"{path} has more than {MOST_SETTINGS:,} settings")
    return {name: value for name, value in flat if name}


def _yaml(path: Path) -> dict[Any, Any]:
    neither = f"{path} is neither a YAML file of settings nor a log that begins with verl's config"
    if path.suffix == ".sh":
        raise InputError(f"{path} is a script; run it with `--cfg job --resolve` added, and import what it prints")
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise InputError(neither)
    try:
        tree = yaml.safe_load(BEFORE_VERLS_YAML.sub("", read_text(path, MAX_SETTINGS_BYTES)))
    except RecursionError:
        raise too_deep(path) from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{neither}: {' '.join(str(error).split())[:300]}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} is empty" if tree is None else neither)
    return tree


def _printed_config(path: Path) -> dict[Any, Any] | None:
    """Ray puts a prefix before each line of the config, and other processes' lines may come between them."""
    prefix = None
    text = ""
    with closing(LogFile(path)) as log:
        for line in islice(log.all_lines(), HEAD_LINES):
            line = TIMESTAMP.sub("", line)
            if prefix is None and PRINTED_START in line:
                prefix = line.partition(PRINTED_START)[0]
            if prefix is None or not line.startswith(prefix + (" " if text else "")):
                continue
            text += line.removeprefix(prefix) + "\n"
            if len(text) > MAX_SETTINGS_BYTES:
                raise too_large(f"the config in {path}", MAX_SETTINGS_BYTES)
            if line.rstrip().endswith("}") and (tree := _literal(text)):
                return tree
    if text:
        raise InputError(
            f"verl's config in {path} is cut off or damaged; run verl with `--cfg job --resolve`, and import that"
        )
    return None


def _literal(text: str) -> dict[Any, Any] | None:
    try:
        return dict(ast.literal_eval(text))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _leaves(value: Any, names: tuple[str, ...], path: Path) -> Iterator[tuple[str, Any]]:
    """What is inside a list comes without a name, only to be counted."""
    if len(names) > MAX_DEPTH:
        raise too_deep(path)
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, (*names, str(key)), path)
        return
    yield ".".join(names), value
    for item in value if isinstance(value, list) else ():
        yield from (("", None) for _ in _leaves(item, (*names, ""), path))
