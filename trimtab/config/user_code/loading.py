"""Loads `FILE.py:NAME`, be it a reward, a tool, an environment, a loss, an advantage or a policy's logic.

A file can import the files beside it by their names, though an installed package of the same name comes first. It can
also import them relatively, and is then loaded as a part of its package, or of its folder if it is in none.
"""

import ast
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from trimtab.config.user_code import by_path
from trimtab.config.user_code.errors import BadCode

Function = Callable[..., Any]

USERS_FOLDERS: list[str] = []
"""The folders of the files that this process has loaded."""


def load_named(given: str, kind: str, defaults: tuple[str, ...] = (), fresh: bool = False) -> Any:
    """Return what `FILE.py:NAME` refers to. A bare `FILE.py` means the first of `defaults` that it has.

    `kind` is the word for it in messages. A file is run once in each process, unless it must be `fresh`.
    """
    file, name = split_name(given)
    names = (name,) if name else defaults
    if not (file.endswith(".py") and names):
        raise BadCode(f"{given!r} should be a file and a {kind} in it, such as 'mine.py:NAME'")
    module = _import_file(Path(file), fresh)
    for candidate in names:
        if hasattr(module, candidate):
            return getattr(module, candidate)
    public = [each for each, value in vars(module).items() if each[0] != "_" and not inspect.ismodule(value)]
    raise BadCode(f"{file} has no {kind} {' or '.join(map(repr, names))}; it has {', '.join(public) or 'none'}")


def split_name(given: str) -> tuple[str, str]:
    """Return the two parts of `FILE.py:NAME`. Either may be empty."""
    if given.endswith(".py"):
        return given, ""
    file, _, name = given.rpartition(":")
    return file, name


@dataclass(frozen=True)
class NamedFunction:
    """Stands for `FILE.py:FUNCTION`. It can be sent to another process, which loads the file at the first call."""

    given: str

    def __call__(self, *arguments: Any) -> Any:
        return _function(self.given)(*arguments)


def name_of(function: Function) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


@functools.cache
def _function(given: str) -> Any:
    return load_named(given, "function")


def _import_file(file: Path, fresh: bool) -> ModuleType:
    if not file.is_file():
        raise BadCode(f"there is no file {file}")
    file = file.parent.resolve() / file.name
    root = next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)
    for folder in map(str, (file.parent, root)):
        if folder not in USERS_FOLDERS:
            USERS_FOLDERS.append(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    importlib.invalidate_caches()
    name = _module_name(file, root)
    if fresh:
        sys.modules.pop(name, None)
    return importlib.import_module(name)


def _module_name(file: Path, root: Path) -> str:
    """Prefer the name by which the file's neighbours import it, so that all share one copy of its state.

    `root` holds the outermost package around the file. A file that doesn't need its package is loaded without it, as
    the package may import much that isn't installed.
    """
    if not _imports_relatively(file):
        return file.stem if _leads_to(file.stem, file) else by_path.module_name(file)
    parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
    is_importable = _leads_to(parts[0], root / parts[0] / "__init__.py")
    return ".".join(parts if is_importable else [by_path.module_name(root), *parts])


def _imports_relatively(file: Path) -> bool:
    nodes = ast.walk(ast.parse(file.read_bytes(), file))
    return any(isinstance(node, ast.ImportFrom) and node.level for node in nodes)


def _leads_to(name: str, file: Path) -> bool:
    """Whether `import name` gives this file."""
    try:
        spec = find_spec(name) if name.isidentifier() else None
    except ValueError:  # the name is taken by a module that has no file
        return False
    return bool(spec and spec.origin and Path(spec.origin) == file)
