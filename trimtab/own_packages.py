"""Keeps a user's `trainer.py`, `sampler.py` or `controller.py` from standing in for our packages of those names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType

SHARED_NAMES = ("controller", "sampler", "trainer")


class _OwnPackages:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in SHARED_NAMES:
            return PathFinder.find_spec(name, [str(Path(__file__).parent.parent)])
        return None


def prefer_own_packages() -> None:
    """Call this only in a process of ours. Ray's workers inherit a `PYTHONPATH` that may include the user's folder."""
    if _OwnPackages not in sys.meta_path:
        sys.meta_path.insert(0, _OwnPackages)


class _UsersModules:
    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, self._folders) if name in SHARED_NAMES else None
        return spec if spec and spec.origin else None


def prefer_users_modules(folders: list[str]) -> None:
    """In a process that is there for the user's code, let these names mean the user's files, if `folders` has them."""
    sys.meta_path.insert(0, _UsersModules(folders))


@contextmanager
def own_package(package: str, importer: str) -> Iterator[None]:
    """In a user's process, make this name mean our package inside this context, and theirs after it if they have one.

    Pickle finds a class by the name of its module, so our modules get second names under `importer`, and our classes
    go by those. A pickle then opens in any process, whatever the name means there.
    """
    ours = _OwnPackages.find_spec(package)
    found = find_spec(package)
    clash = ours and found and found.origin != ours.origin
    if clash:
        theirs = {name: sys.modules.pop(name) for name in _modules_of(package)}
        sys.meta_path.insert(0, _OwnPackages)
    try:
        yield
        for name, module in _modules_of(package).items():
            sys.modules[f"{importer}.{name}"] = module
            for value in vars(module).values():
                if isinstance(value, type | FunctionType) and value.__module__ == name:
                    value.__module__ = f"{importer}.{name}"
    finally:
        if clash:
            sys.meta_path.remove(_OwnPackages)
            for name in _modules_of(package):
                del sys.modules[name]
            sys.modules.update(theirs)


def _modules_of(package: str) -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] == package}
