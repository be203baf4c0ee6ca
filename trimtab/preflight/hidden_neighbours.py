"""Warns of a file beside the user's code that an import seems to mean, but that loses to an installed module."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from controller.policy import Policy
from trimtab.config.job import Job
from trimtab.config.user_code.loading import USERS_FOLDERS, split_name
from trimtab.episodes.rewards.pool import reward_set_of
from trimtab.own_packages import SHARED_NAMES


def hidden_neighbours(job: Job, policy: Policy) -> Iterator[str]:
    named = [*reward_set_of(job).functions.values(), job.algorithm.advantage, job.algorithm.loss, policy.logic]
    if job.environment:
        named += [job.environment.tools, job.environment.factory, job.environment.agent]
    for file in dict.fromkeys(Path(split_name(each)[0]) for each in named if each):
        if file.suffix == ".py" and file.is_file():
            yield from _warnings(file.parent.resolve() / file.name)


def _warnings(file: Path) -> Iterator[str]:
    for name in sorted(_plain_imports(file) - {file.stem, *SHARED_NAMES}):
        places = (file.parent / name / "__init__.py", file.parent / f"{name}.py")
        neighbour = next(filter(Path.is_file, places), None)
        if neighbour and _is_installed(name, file.parent):
            yield (
                f"{file.name} imports {name}, and gets the installed or standard module of that name, not {neighbour}. "
                f"If you mean that file, write `from . import {name}`."
            )


def _plain_imports(file: Path) -> set[str]:
    """Leave out a name that the file also imports relatively, as its writer then knows the two apart."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # loading the file reports this
        return set()
    plain: set[str] = set()
    relative: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            names = [module] if module else [alias.name for alias in node.names]
            found = relative if getattr(node, "level", 0) else plain
            found.update(name.partition(".")[0] for name in names)
    return plain - relative


def _is_installed(name: str, folder: Path) -> bool:
    """This process may have the user's folders early on its path, as a script does, but a host has them last."""
    theirs = {folder, *map(Path, USERS_FOLDERS)}
    try:
        spec = find_spec(name)
    except ValueError:  # the name is taken by a module that has no file
        return True
    if spec and spec.origin and spec.has_location:
        origin = Path(spec.origin)
        home = origin.parents[1] if spec.submodule_search_locations else origin.parent
        if home.resolve() in theirs:
            spec = PathFinder.find_spec(name, [each for each in sys.path if Path(each).resolve() not in theirs])
    return bool(spec and spec.origin)
