"""Converts the controller's state to JSON and back, and migrates one that an earlier release stored.

A new field with a default needs no migration. To rename or remove a field of the controller's state, or to change its
meaning, append a function to `MIGRATIONS`. A stored field that no class knows is an error, so none is lost in silence.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from cattrs import Converter
from cattrs.cols import is_namedtuple, namedtuple_dict_structure_factory, namedtuple_dict_unstructure_factory

from controller.model.fitting import Array
from trimtab.errors import InputError
from trimtab.records.watchdog_migration import to_watchdog

Stored = dict[str, Any]

MIGRATIONS: list[Callable[[Stored], Stored]] = [to_watchdog]
"""The function at index `n` turns a stored controller state of version `n + 1` into one of the next version."""
ARRAY = "array of floats"


def _from_numpy(value: Any) -> Any:
    return {ARRAY: value.tolist()} if isinstance(value, np.ndarray) else value


def _to_numpy(value: Any, _: Any) -> Any:
    return np.array(value[ARRAY], dtype=float) if isinstance(value, dict) else float(value)


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they are stored as text that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


converter = Converter(forbid_extra_keys=True)
converter.register_unstructure_hook_factory(is_namedtuple, namedtuple_dict_unstructure_factory)
converter.register_structure_hook_factory(  # the last argument forbids extra keys
    is_namedtuple, lambda kind: namedtuple_dict_structure_factory(kind, converter, "from_converter", True)
)
converter.register_unstructure_hook_func(lambda kind: kind in (Array, Array | float), _from_numpy)
converter.register_structure_hook_func(lambda kind: kind in (Array, Array | float), _to_numpy)


def to_stored(holder: Any) -> Stored:
    """`holder` is a dataclass whose field `controller` has the state."""
    stored: Stored = _strict(converter.unstructure(holder))
    stored["controller"]["version"] = len(MIGRATIONS) + 1
    return stored


def migrated(stored: Stored, source: object) -> Stored:
    state = dict(stored["controller"])
    version = state.pop("version", 1)  # the first release stored no version
    if version > len(MIGRATIONS) + 1:
        raise InputError(f"{source} has a controller state of version {version}; upgrade Trimtab to resume from it")
    for migrate in MIGRATIONS[version - 1 :]:
        state = migrate(state)
    return stored | {"controller": state}
