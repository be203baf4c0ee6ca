"""Converts the controller's state to JSON and back, and migrates one that an earlier release stored.

A new field with a default needs no migration. To rename or remove a field of the controller's state, or to change its
meaning, append a function to `MIGRATIONS`. A stored field that no class knows is an error, so none is lost in silence.
"""

import copy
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


def _with_one_gate(state: Stored) -> Stored:
    """The guards' history gives way to the gate and to setbacks. Proposals, reviews and an undo's rest start again."""
    state = copy.deepcopy(state)
    history = state.pop("history")
    setbacks = []
    collapsed_at = state.pop("collapsed_at")
    collapsed_lag = state.pop("collapsed_lag")
    if collapsed_at > 0:
        setbacks.append({"step": collapsed_at, "knob": "max_staleness", "last_good": collapsed_lag - 1, "direction": 1})
    state["review"] = {"changed_at": max(history["changed_at"], 0), "setbacks": setbacks}
    state["gate"] = {"has_moved": history["moved_at"] > 0}

    state.pop("episodes_set_at", None)
    sizing = state.get("sizing", {})
    sizing.pop("direction", None)
    for mark in sizing.get("marks", []):
        mark["step"] = sizing["looked_at"]
    signals = state["signals"]
    signals.pop("last_step_s", None)
    signals["costs"].pop("log_sequences")
    signals.get("episodes", {}).pop("peaks", None)
    return state


MIGRATIONS: list[Callable[[Stored], Stored]] = [to_watchdog, _with_one_gate]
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
