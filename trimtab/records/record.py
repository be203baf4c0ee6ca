"""The base of the typed records, each of which is one line of a JSON Lines file in a run's folder.

A record holds only the fields that it was given. So a field that a run doesn't have stays out of the file, one that
it failed to measure is written as null, and a record that is read in part takes no memory for the rest.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, dataclass_transform

from pydantic import Field, TypeAdapter, ValidationError, WrapValidator, with_config
from typing_extensions import TypedDict

from trimtab.errors import InputError

LARGEST = 1e30
"""Sums and squares of numbers below this don't overflow."""


def _or_nan(value: Any, check: Callable[[Any], float]) -> float:
    return math.nan if value is None or value != value else check(value)


OR_NAN = WrapValidator(_or_nan)
"""Lets a number inside a table be null or NaN, and reads both as NaN."""
Count = Annotated[int, Field(ge=0, lt=10**12)]
Amount = Annotated[float, Field(ge=0, lt=LARGEST)]
Number = Annotated[float, Field(gt=-LARGEST, lt=LARGEST)]
Entry = Annotated[float, OR_NAN]


class BadRecord(ValueError):
    """The message follows the words "line 7", as in "has no time_s"."""


class MissingField(InputError, AttributeError):
    """A reader needs a field that Trimtab always writes, and the record doesn't have it."""


@dataclass_transform(kw_only_default=True)
class Record:
    """A subclass declares its fields as a dataclass does. A field that is absent reads as its default."""

    FIELDS: ClassVar[Mapping[str, Any]]
    """Each field's type."""
    _NULLABLE: ClassVar[set[str]]
    _VALIDATOR: ClassVar[TypeAdapter[dict[str, Any]]]

    def __init_subclass__(cls) -> None:
        cls.FIELDS = dict(cls.__annotations__)
        cls._NULLABLE = {name for name, default in vars(cls).items() if name in cls.FIELDS and default is None}
        cls._VALIDATOR = _validator(cls.__name__, cls.FIELDS)

    def __init__(self, **fields: Any) -> None:
        if unknown := fields.keys() - self.FIELDS.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        vars(self).update(fields)

    @classmethod
    def from_json(cls, values: Any, fields: Collection[str] | None = None, needed: Collection[str] = ()) -> Self:
        """Checks a parsed line, and keeps these of its `fields`, or else all that the class knows. NaN counts as null.

        Raises BadRecord if a value is of the wrong kind, or if a `needed` field is absent.
        """
        if not isinstance(values, dict):
            raise BadRecord("is not a JSON object")
        kept = {}
        for name in cls.FIELDS if fields is None else fields:
            if name not in values:
                continue
            value = values[name]
            if value is not None and value == value:  # NaN differs from itself
                kept[name] = value
            elif name in cls._NULLABLE or name in needed:
                kept[name] = None
        for name in needed:
            if name not in kept:
                raise BadRecord(f"has no {name}")
        try:
            return cls(**cls._VALIDATOR.validate_python(kept))
        except ValidationError as error:
            raise BadRecord(problem_in(error)) from None

    def to_json(self) -> dict[str, Any]:
        """The fields that the record has, in the form that `json.dumps` takes."""
        return {name: _with_named_parts(value) for name, value in vars(self).items()}

    def has(self, field: str) -> bool:
        """Whether the field was given, even as None."""
        return field in vars(self)

    def number(self, field: str) -> float | None:
        """A field's value, or None if it is absent, null or not finite. It serves readers of damaged records."""
        if field not in self.FIELDS:
            raise AttributeError(f"{type(self).__name__} has no field {field}")
        value = vars(self).get(field)
        return value if value is not None and math.isfinite(value) else None

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    if not TYPE_CHECKING:  # a type checker that saw this method would accept any misspelt field

        def __getattr__(self, name: str) -> Any:
            if name in self.FIELDS:
                raise MissingField(f"a record of the run has no {name}, which Trimtab always writes")
            raise AttributeError(f"{type(self).__name__} has no field {name}")


def problem_in(error: ValidationError) -> str:
    """Says what is wrong with a record, in words that follow "line 7"."""
    first = error.errors()[0]
    if not first["loc"]:
        return "is not a JSON object"
    key = first["loc"][0]
    return f"has no {key}" if first["type"] == "missing" else f"has {first['input']!r:.40} in {key}"


def _validator(name: str, fields: Mapping[str, Any]) -> TypeAdapter[dict[str, Any]]:
    """It is built on first use, so a run that only writes records never pays for it."""
    make_schema: Any = TypedDict  # a type checker allows this call only with literal fields
    return TypeAdapter(with_config(defer_build=True)(make_schema(name, fields, total=False)))


def _with_named_parts(value: Any) -> Any:
    """JSON would write a named tuple as a list, so one that is a field or an item of one becomes a dict."""
    if isinstance(value, list | tuple) and value:
        if hasattr(value, "_asdict"):
            return value._asdict()
        if hasattr(value[0], "_asdict"):
            return [item._asdict() for item in value]
    return value
