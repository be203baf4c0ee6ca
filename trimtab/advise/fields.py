"""Extracts numbers from a log's lines, for the importers."""

import json
import re
from typing import Any

LARGEST = 1e18
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|nan|inf)"
VALUE = rf"(?:[\w.]+\()?({NUMBER})\)?"
"""A printed number, which may be wrapped as in `np.float64(1.5)`."""
SCORE = re.compile(r"^(?!tim|perf/|profiling/).*(reward|score)(_mean|/mean(@\d+)?)?$")

Values = dict[str, float]


def json_object(line: str) -> dict[str, Any]:
    """The JSON object on a line, after any timestamp or prefix. It is empty if there is none, or the line is cut."""
    try:
        found, _ = json.JSONDecoder().raw_decode(line, line.index("{"))
    except (ValueError, RecursionError):
        return {}
    return found


def amounts(fields: dict[str, Any]) -> Values:
    """The fields that can be a time or a count. NaN and infinite values are left out, and negative ones but scores."""
    numbers = ((key, value) for key, value in fields.items() if type(value) in (int, float))
    return {key: float(value) for key, value in numbers if abs(value) < LARGEST and (value >= 0 or SCORE.search(key))}


def picked(values: Values, *keys: str) -> Values:
    return {key: values[key] for key in keys if key in values}


def total(values: Values, *keys: str) -> float | None:
    """The sum of the values of these keys, or None if none of the keys is present."""
    present = [values[key] for key in keys if key in values]
    return sum(present) if present else None


def first(values: Values, *keys: str) -> float | None:
    return next((values[key] for key in keys if key in values), None)


def seat_share(values: Values, mean_key: str, longest_key: str) -> float | None:
    """The mean response length over the longest, if both are logged."""
    mean, longest = values.get(mean_key), values.get(longest_key)
    return min(1.0, mean / longest) if mean and longest else None
