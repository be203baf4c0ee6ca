"""Finds the reward functions that a job names."""

from typing import Any

from trimtab.config.user_code.errors import BadCode
from trimtab.config.user_code.loading import Function, load_named

DEFAULT_NAMES = ("compute_score", "score")


class BadReward(BadCode):
    """A mistake in how the reward is named or written."""


def load_functions(name: str) -> list[Function]:
    """Imports the function that `name` refers to, or each function of a list such as TRL's `reward_funcs`."""
    if name == "math":
        from trimtab.episodes.rewards import builtin

        return [builtin.math]
    if ".py" not in name:
        raise BadReward("it should be 'math', or a file and a function such as 'rewards.py:score'")
    found = load_named(name, "function", DEFAULT_NAMES)
    functions: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not (functions and all(map(callable, functions))):
        raise BadReward(f"it should be a function or a list of functions, but it is {found!r:.100}")
    return functions
