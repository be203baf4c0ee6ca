"""Makes any file or folder importable, under a module name that spells out its path.

The name starts with this module's own, so a process that a pool has spawned can unpickle the user's functions too.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from urllib.parse import quote, unquote

__path__: list[str] = []  # only a package may have modules under its name


def module_name(path: Path) -> str:
    return f"{__name__}.{quote(str(path)).replace('.', '%2E')}"


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, spelt = name.rpartition(".")
        if parent != __name__:
            return None
        location = Path(unquote(spelt))
        if location.is_file():
            return spec_from_file_location(name, location)
        folder = ModuleSpec(name, None, is_package=True)
        folder.submodule_search_locations = [str(location)]
        return folder


sys.meta_path.append(_Finder)
