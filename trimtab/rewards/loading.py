"""Imports the user's reward."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

DEFAULT_NAMES = ("compute_score", "score")

Function = Callable[..., Any]


class BadReward(Exception):
    """A mistake in how the reward is named or written. It is reported without a traceback."""


def load_functions(name: str) -> list[Function]:
    """Imports the function that `name` refers to, or each function of a list such as TRL's `reward_funcs`."""
    if name == "math":
        from trimtab.rewards import builtin

        return [builtin.math]
    file, _, function = (name, "", "") if name.endswith(".py") else name.rpartition(":")
    if not file.endswith(".py"):
        raise BadReward("it should be 'math', or a file and a function such as 'rewards.py:score'")
    module, names = _import(Path(file)), (function,) if function else DEFAULT_NAMES
    for candidate in names:
        found = getattr(module, candidate, None)
        functions: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
        if functions and all(map(callable, functions)):
            return functions
    defined = ", ".join(name for name, value in vars(module).items() if inspect.isfunction(value))
    raise BadReward(f"{file} has no function {' or '.join(map(repr, names))}; it has {defined or 'none'}")


def _import(file: Path) -> ModuleType:
    if not file.is_file():
        raise BadReward(f"there is no file {file}")
    sys.path.insert(0, str(file.parent))  # so that the reward can import the files beside it
    spec = importlib.util.spec_from_file_location("trimtab_reward", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
