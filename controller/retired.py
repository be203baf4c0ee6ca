"""Migrates the keys that a policy of an earlier release may have, in its sections and in its `[tune]` table."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from controller.section import LARGEST


class Retired(NamedTuple):
    defaults: tuple[Any, ...]
    """Its default in each release. Stored policies have every key, so only another value was the user's choice."""
    instead: str
    """What a user who had set it needs to know."""
    successor: str | None = None
    factor: float = 1.0
    """The successor's value, as a multiple of this key's."""


GATE = "guards.change_cost_steps and guards.payback_factor say how readily the controller acts"
MEASURED = "measured step times correct the planner"

RETIRED = {
    "objective.min_saving": Retired((0.04,), GATE),
    "objective.every_steps": Retired((5,), GATE),
    "lending.payback_factor": Retired((2.0,), "guards.payback_factor applies to lending too"),
    "planner.explore_every_steps": Retired((30,), "all splits are searched every estimation.max_age_steps"),
    "planner.staleness_tolerance": Retired((0.01,), "planner.tolerance replaces it", "planner.tolerance", 0.3),
    "planner.probe_share": Retired((0.2,), MEASURED),
    "planner.probe_after_steps": Retired((12,), MEASURED),
    "guards.min_gain": Retired((0.005, 0.01), GATE),
    "guards.min_move_gain": Retired((0.005,), GATE),
    "guards.urgent_gain": Retired((0.25,), GATE),
    "guards.persist_steps": Retired((3,), GATE),
    "guards.cooldown_steps": Retired((4,), GATE),
    "guards.reverse_after_steps": Retired((20,), GATE),
    "guards.undo_loss": Retired((0.15,), "any sure loss is taken back"),
    "guards.ess_surprise": Retired((0.6,), "guards.ess_floor is a share of the expected ESS"),
}


CALMING = ("guards.min_gain", "guards.persist_steps", "guards.cooldown_steps")
"""A user who raised one of these wanted fewer changes, so the cost of a change rises by the same factor."""


def migrated(policy: Mapping[str, Any], change_cost_steps: float) -> tuple[dict[str, Any], str | None]:
    """The policy's values without retired keys, and one note on those of the user's choices that are dropped.

    `change_cost_steps` is the default of that key.
    """
    values = {name: dict(each) if isinstance(each, dict) else each for name, each in policy.items()}
    tune = flattened(values["tune"]) if isinstance(values.get("tune"), dict) else {}
    dropped: dict[str, list[str]] = {}
    calming = 1.0
    for key, retired in RETIRED.items():
        section, name = key.split(".")
        table = values.get(section)
        value = table.pop(name, None) if isinstance(table, dict) else None
        is_chosen = value is not None and value not in retired.defaults
        asked = tune.pop(key, None)
        if is_chosen and key in CALMING and isinstance(value, int | float):
            calming = max(calming, value / retired.defaults[0])
        if not retired.successor:
            if is_chosen or asked not in (None, "pinned"):
                dropped.setdefault(retired.instead, []).append(key)
            continue
        new_section, new_name = retired.successor.split(".")
        if is_chosen and isinstance(values.setdefault(new_section, {}), dict):
            values[new_section].setdefault(new_name, _scaled(value, retired.factor))
        if asked is not None:
            tune.setdefault(retired.successor, _scaled(asked, retired.factor))
    if calming > 1:
        values["guards"].setdefault("change_cost_steps", min(calming * change_cost_steps, LARGEST))
    if isinstance(values.get("tune"), dict):
        values["tune"] = tune
    if not dropped:
        return values, None
    clauses = "; ".join(f"{', '.join(keys)} ({instead})" for instead, keys in dropped.items())
    return values, f"These keys of the policy are retired: {clauses}."


def flattened(tune: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads a dotted key as a table."""
    flat: dict[str, Any] = {}
    for name, value in tune.items():
        flat |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def _scaled(value: Any, factor: float) -> Any:
    """A value or a range in the successor's units. Anything else is left for the schema to judge."""
    if isinstance(value, list):
        return [_scaled(end, factor) for end in value]
    return value * factor if type(value) in (int, float) and factor != 1 else value
