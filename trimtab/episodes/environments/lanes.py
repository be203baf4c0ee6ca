"""Chooses the thread for each sync call of a tool or an environment. A call is placed before it begins, and runs once.

A call runs on its episode's own thread, so that slow ones overlap, and `stand_ins` makes sqlite work there.
But only the main thread can be interrupted inside C code, such as a sleep, a regular expression or a huge power. So a
function that sets alarms runs on the main thread, one call at a time, however slow it is.
"""

import asyncio
import contextlib
import functools
import inspect
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from trimtab.config.user_code.loading import Function
from trimtab.episodes.environments import stand_ins
from trimtab.episodes.hosts.main_thread import MainThread

SIGNS_OF_ALARMS = {"SIGALRM", "ITIMER_REAL", "interrupt_main", "math_verify", "main_thread"}
"""Code that mentions one of these names is expected to set alarms, so that even its first call is placed well."""


@dataclass
class Habits:
    """What is known of one function."""

    sets_alarms: bool


class Lanes:
    def __init__(self, main_thread: MainThread, only_main_thread: bool = False) -> None:
        self.main_thread = main_thread
        self.only_main_thread = only_main_thread
        self.queue_for_main = asyncio.Lock()
        """Calls wait here, so that a reward never waits for more than one."""
        self._habits: dict[object, Habits] = {}

    def habits_of(self, function: Function) -> Habits:
        """All the objects of a class share the habits of each method."""
        function = _unwrapped(function)
        owner = type(function.__self__) if inspect.ismethod(function) else None
        code = _code_of(function)
        key = owner, code and (code.__qualname__, code.__code__)  # an object may make its tools afresh
        if key not in self._habits:
            self._habits[key] = Habits(sets_alarms=bool(code and _mentions_alarms(code, owner)))
        return self._habits[key]


def insists_on_main_thread(function: Function) -> bool:
    """The user sets `main_thread = True` on a tool or a factory that needs it for a reason that we can't see."""
    return getattr(_unwrapped(function), "main_thread", False) is True


def _unwrapped(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _code_of(value: Any) -> FunctionType | None:
    """Return the Python function that calling this value runs, if it has one and is no class."""
    value = _unwrapped(value)
    if inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        value = value.__func__
    elif callable(value) and not isinstance(value, FunctionType | type):
        value = inspect.getattr_static(value, "__wrapped__", None) or inspect.getattr_static(value, "__call__", None)
    return value if isinstance(value, FunctionType) else None


def _mentions_alarms(start: FunctionType, owner: type | None) -> bool:
    """Search a function, and those that it calls by name."""
    seen = {start}
    waiting = [start]
    while waiting:
        function = waiting.pop()
        names = set(_names_in(function.__code__))
        if names & SIGNS_OF_ALARMS:
            return True
        for value in _values_named(function, names, owner):
            called = _code_of(value)
            if called in (signal.alarm, signal.setitimer):
                return True
            if called and called not in seen and called.__module__ != stand_ins.__name__:
                seen.add(called)
                waiting.append(called)
    return False


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _values_named(function: FunctionType, names: set[str], owner: type | None) -> Iterator[Any]:
    """Yield what the names may mean: globals, a module's or the class's attributes, and a decorator's variables."""
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    yield from values
    for space in (*filter(inspect.ismodule, values), *(owner.__mro__ if owner else ())):
        yield from (vars(space).get(name) for name in names)
