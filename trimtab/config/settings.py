"""Reads and writes TOML settings. An error gives the key, the value received, and what is allowed."""

import difflib
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from trimtab.data.size_limits import MAX_DEPTH, MAX_SETTINGS_BYTES, is_too_deep, too_deep
from trimtab.data.text import read_text
from trimtab.errors import InputError

Schema = TypeVar("Schema", bound=BaseModel)

LISTED_ERRORS = 10
DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
"""Matches a dotted key with too many parts. It is refused before parsing, as tomllib would need quadratic memory."""
TYPO_FIXES = {
    "[\u2018\u2019\u201c\u201d]": "use straight quotes",
    "[\u00a0\u200b\u3000]": "it has a special space; type an ordinary one",
    r'= *"[^"]*\\': "put text with backslashes in single quotes",
    r"= *(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"= *-?\d+,\d": "write numbers without commas",
    r"= *[A-Za-z./~]": "put text in quotes",
}


def load_settings(schema: type[Schema], path: Path, overrides: Iterable[str] = ()) -> Schema:
    return validated(schema, read_settings(path, overrides), str(path))


def read_settings(path: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty")
    try:
        values = _parsed(text, path)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}{_faulty_line(text, error)}") from error
    return with_overrides(values, overrides)


def absolute_path(given: str, folder: Path) -> Path:
    """Resolves a path that a settings file in `folder` gives."""
    return (folder / Path(given).expanduser()).resolve()


def with_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        _override(values, override)
    return values


def validated(schema: type[Schema], values: dict[str, Any], source: str) -> Schema:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # List unknown keys first, because a misspelt key is also reported as a missing one.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        causes = [_explain(schema, detail) for detail in details[:LISTED_ERRORS]]
        more = f"; and {len(details) - LISTED_ERRORS:,} more" if len(details) > LISTED_ERRORS else ""
        raise InputError(f"{source}: {'; '.join(causes)}{more}") from None


def as_toml(settings: BaseModel, commented: bool = False) -> str:
    """Formats settings as TOML. With `commented`, each key in a section gets its description as a comment."""
    import tomlkit

    document = tomlkit.parse(tomlkit.dumps(settings.model_dump(exclude_none=True)))
    for name, section in settings:
        if commented and isinstance(section, BaseModel):
            table: Any = document[name]
            for key, field in type(section).model_fields.items():
                if key in table and field.description:
                    table.item(key).comment(field.description)
    return tomlkit.dumps(document)


def _parsed(text: str, source: object) -> dict[str, Any]:
    if DEEP_KEY.search(text):
        raise too_deep(source)
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep(source) from None
    if is_too_deep(values):
        raise too_deep(source)
    return values


def _faulty_line(text: str, error: ValueError) -> str:
    number = re.search(r"at line (\d+)", str(error))
    if not number:
        return ""
    line = text.split("\n")[int(number[1]) - 1].strip()[:100]
    for typo, fix in TYPO_FIXES.items():
        if re.search(typo, line):
            return f": {line!r}; {fix}"
    return f": {line!r}"


def _override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, such as train.steps=10; got {override!r}")
    *sections, name = key.strip().split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise InputError(f"--set {key}: {section} is a value, not a section")
    try:
        values[name] = _parsed(f"value = {text}", f"--set {key}")["value"]
    except ValueError:
        values[name] = text


def _explain(schema: type[BaseModel], detail: ErrorDetails) -> str:
    location = detail["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")[:100]
    if detail["type"] == "extra_forbidden":
        without_indices = ".".join(part for part in location if isinstance(part, str))
        return f"unknown key {key}{_suggestion(schema, without_indices)}"
    if detail["type"] == "missing":
        below = {name: needed for name, needed in _keys(schema).items() if name.rpartition(".")[0] == key}
        required = [name for name, needed in below.items() if needed] or list(below)[:1]
        return f"{' and '.join(required) or key} is required"
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}".removeprefix(": ")
    if key == "format_version" and isinstance(detail["input"], int):
        return f"format_version {detail['input']!r} is unknown to this release of Trimtab; upgrade to read the file"
    allowed = "Input should be a section" if detail["type"] == "model_type" else detail["msg"]
    return f"{key} is {detail['input']!r:.100}, but {re.sub('^(Input|String) ', 'it ', allowed)}"


def _suggestion(schema: type[BaseModel], key: str) -> str:
    """Suggests the nearest known key, which may be the same name in another section."""
    known = list(_keys(schema))
    name = key.rpartition(".")[2].lower()
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    if len(elsewhere) > 1 and key.rpartition(".")[0] in known:  # a name that several sections have points to none
        elsewhere = []
    if nearest := difflib.get_close_matches(key.lower(), elsewhere or known, n=1, cutoff=0 if elsewhere else 0.75):
        return f" (did you mean {nearest[0]}?)"
    siblings = [other for other in known if other.rpartition(".")[0] == key.rpartition(".")[0]]
    return f" (choose from {', '.join(siblings)})"


def _keys(schema: type[BaseModel], prefix: str = "") -> dict[str, bool]:
    """Maps every dotted key of a schema to whether it is required."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[prefix + name] = field.is_required()
        kinds = (field.annotation, *get_args(field.annotation))
        for kind in (*kinds, *(inner for each in kinds for inner in get_args(each))):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys |= _keys(kind, f"{prefix}{name}.")
    return keys
