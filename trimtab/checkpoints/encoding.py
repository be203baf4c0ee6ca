"""Dataclasses and named tuples as plain JSON values, and back. Nothing is pickled.

A field that the stored value lacks gets its default, and one that the class lacks is dropped, so a release can add to
the controller's state and still open an earlier checkpoint.
"""

from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

ARRAY = "array of floats"


def to_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {ARRAY: value.tolist()}
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: to_plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(each) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def from_plain(kind: Any, value: Any) -> Any:
    if isinstance(value, dict) and ARRAY in value:
        return np.array(value[ARRAY], dtype=float)
    if not isinstance(value, dict | list):
        return value
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    if isinstance(value, list):
        return tuple(from_plain(get_args(kind)[0], each) for each in value)
    if get_origin(kind) is dict:
        return value
    hints = get_type_hints(kind)
    return kind(**{name: from_plain(hints[name], each) for name, each in value.items() if name in hints})
