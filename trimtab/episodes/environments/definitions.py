"""Loads the user's tools and factories, and tells the two kinds of environment apart."""

import inspect
from collections.abc import Mapping
from typing import Any

from trimtab.config.user_code.errors import BadCode
from trimtab.config.user_code.loading import Function, load_named, name_of

SOLE = ""
"""The name of the environment, unless the factory is TRL's dict of several, from which a column chooses."""
CHOOSING_COLUMN = "environment"


class BadEnvironment(BadCode):
    """A mistake in how an environment is named or written."""


def load_tools(name: str | None) -> dict[str, Function]:
    found = load_named(name, "list of tools") if name else []
    tools = list(found) if isinstance(found, list | tuple) else [found]
    if not all(map(callable, tools)):
        raise BadEnvironment(f"environment.tools should name a list of functions, but it is {found!r:.100}")
    return by_name(tools)


def load_factories(name: str | None) -> dict[str, Function | None]:
    if name is None:
        return {SOLE: None}
    found = load_named(name, "factory")
    factories = dict(found) if isinstance(found, Mapping) else {SOLE: found}
    if not factories or not all(isinstance(key, str) and callable(each) for key, each in factories.items()):
        raise BadEnvironment(f"environment.factory should name a class or a function, but it is {found!r:.100}")
    return factories


def by_name(tools: list[Function]) -> dict[str, Function]:
    names = list(map(name_of, tools))
    twice = next((name for name in names if names.count(name) > 1), None)
    if twice:
        raise BadEnvironment(f"two tools are both called {twice!r}")
    return dict(zip(names, tools, strict=True))


def takes_steps(environment: Any) -> bool:
    """Whether it has `reset(row)` and `step(text)`. TRL's kind may have a tool called `step`, but takes `**row`."""
    if not callable(getattr(environment, "reset", None)):
        raise BadEnvironment(f"{type(environment).__name__} has no `reset` method")
    kinds = [each.kind for each in inspect.signature(environment.reset).parameters.values()]
    takes_a_row = bool(kinds) and kinds[0] <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    return hasattr(environment, "step") and takes_a_row and inspect.Parameter.VAR_KEYWORD not in kinds


def closer_of(environment: Any, steps: bool = False) -> Function | None:
    """Return its `close` method. In TRL's kind, one that has parameters is a tool like any other."""
    close = getattr(environment, "close", None)
    return close if callable(close) and (steps or not inspect.signature(close).parameters) else None


def methods_as_tools(environment: Any) -> list[Function]:
    """The public methods in alphabetical order, as in TRL. They are listed on the class, so no property is run."""
    reserved = {"reset", "get_reward", *(["close"] if closer_of(environment) else [])}
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    return [getattr(environment, name) for name in names if name not in reserved and not name.startswith("_")]


def schema_of(tool: Function) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise BadEnvironment(
            f"the tool {name_of(tool)!r} needs type hints and a Google-style docstring; a method that isn't a tool "
            f"needs a name that starts with `_`. {error}"
        ) from None
