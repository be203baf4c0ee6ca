"""A job while it is being imported. It keeps account of every setting of the source: used, left out or refused."""

import math
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Json, TypeAdapter, ValidationError

from trimtab.errors import InputError

Value = TypeVar("Value")
UNKNOWN = "Trimtab doesn't know this setting, so check that it doesn't matter to you"
NODE_GPUS = 8
UNSET: tuple[Any, ...] = (None, "", "???", [], {})


class Draft:
    def __init__(self, settings: Mapping[str, Any], without: Collection[str]) -> None:
        """`without` has the settings that the user has agreed to lose, although the job then trains otherwise."""
        self._settings = {name: value for name, value in settings.items() if value not in UNSET}
        self._without = without
        self._used: set[str] = set()
        self.job: dict[str, dict[str, Any]] = {}
        self.files: dict[str, str] = {}
        """The text of each file that goes beside the job."""
        self.notes: list[str] = []
        """What was assumed, and where the job only comes near its source."""
        self.refused: dict[str, str] = {}
        self.left_out: dict[str, str] = {}

    def get(self, kind: type[Value], *names: str, default: Any = None) -> Value:
        """The first of these settings that is set. PyYAML reads `1e-6` as text, so a value is converted to `kind`."""
        self._used.update(names)
        name = next((name for name in names if name in self._settings), None)
        if name is None:
            return default
        value = self._settings[name]
        if isinstance(value, str) and value.startswith("${"):
            raise InputError(f"{name} is {value}, which is unresolved; print the config with `--cfg job --resolve`")
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name} is {value!r:.100}, but {error.errors()[0]['msg'].lower()}") from None

    def count(self, *names: str, default: int | None = None) -> int:
        """A setting that must be there, and be 1 or more."""
        value = self.get(int, *names, default=default)
        if value is None or value < 1:
            raise InputError(f"{names[0]} is {'not set' if value is None else value}, but should be 1 or more")
        return value

    def texts(self, name: str) -> list[str]:
        """A setting that may be one text or a list of them."""
        return (
            self.get(list[str], name)
            if isinstance(self._settings.get(name), list)
            else [*filter(None, [self.get(str, name)])]
        )

    def below(self, prefix: str) -> dict[str, Any]:
        """The settings in a section, by the rest of their names. TRL also takes a section as a text of JSON."""
        if prefix in self._settings:
            return dict(self.get(Json[dict[str, Any]], prefix))
        found = {name: value for name, value in self._settings.items() if name.startswith(f"{prefix}.")}
        self._used.update(found)
        return {name.removeprefix(f"{prefix}."): value for name, value in found.items()}

    def table(self, prefix: str) -> dict[str, Any] | None:
        """A section that is passed on whole, with its inner tables."""
        table: dict[str, Any] = {}
        for name, value in self.below(prefix).items():
            *outer, key = name.split(".")
            reduce(lambda within, each: within.setdefault(each, {}), outer, table)[key] = value
        return table or None

    def put(self, section: str, **values: Any) -> None:
        if given := {key: value for key, value in values.items() if value is not None}:
            self.job.setdefault(section, {}).update(given)

    def choose(self, name: str, ours: Mapping[Any, Value], default: Any, feature: str) -> Value:
        """Translate a setting that names one of several kinds, and refuse a kind that Trimtab lacks."""
        self._used.add(name)
        value = self._settings.get(name, default)
        if isinstance(value, list) or value not in ours:
            self.refuse(name, feature)
            return ours[default]
        return ours[value]

    def refuse(self, name: str, feature: str) -> None:
        """The job would train otherwise without this setting."""
        self._used.add(name)
        if name in self._without:
            self.left_out[name] = f"Trimtab lacks {feature}, and you chose to go without"
        else:
            value = self._settings.get(name, "unset")
            self.refused[name] = f"{feature} ({name} is {value!r:.60})"

    def refuse_unless(self, neutral: Mapping[str, tuple[str, Collection[Any]]]) -> None:
        """For each setting, this has the feature that it turns on, and the values at which it does nothing."""
        for name, (feature, values) in neutral.items():
            value = self._settings.get(name)
            if value is not None and value not in values and _as_number(value) not in values:
                self.refuse(name, feature)
            self._used.add(name)

    def leave_out_the_rest(self, reasons: Mapping[str, str]) -> None:
        """`reasons` has, for each reason, the patterns of the names that it applies to. The first that fits counts."""
        patterns = [(pattern, why) for why, joined in reasons.items() for pattern in joined.split()]
        for name in self._settings:
            if name not in self._used and not name.endswith("_target_"):
                self.left_out[name] = next((why for pattern, why in patterns if fnmatchcase(name, pattern)), UNKNOWN)

    def put_model(self, name: str | None, setting: str, template: str | None) -> None:
        if not name:
            raise InputError(f"{setting} is not set, so there is no model")
        self.put("model", name=local_or_named(name))
        if template:
            self.files["template.jinja"] = template
            self.put("model", chat_template="template.jinja")

    def put_layout(self, trainers: int, samplers: int, width: int) -> None:
        """With no samplers of their own, the job's GPUs take turns at both roles."""
        if (fitting := math.gcd(width, trainers, samplers, NODE_GPUS)) != width:
            self.notes.append(f"An engine has {fitting} GPUs and not {width}, to divide a node and each role's GPUs.")
            width = fitting
        self.put("cluster", slots=(trainers + samplers) // width, gpus_per_slot=width, gpu="H100")
        self.put("start", **({"trainers": trainers // width} if samplers else {"colocated": True}))
        if trainers + samplers > NODE_GPUS:
            self.put("cluster", address="auto")
        self.notes.append("`plan` and `--dry-run` take the GPUs to be H100s; if yours differ, change cluster.gpu.")


def local_or_named(name: str) -> str:
    """The job is written to another folder, so a path becomes absolute. A hub's name stays as it is."""
    return absolute(name) if name.startswith((".", "~", "/")) or Path(name).exists() else name


def absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _as_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
