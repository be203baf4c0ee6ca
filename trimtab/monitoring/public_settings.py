"""Chooses the settings that a tracker may upload. Text goes only if it is listed here, since it may be a prompt."""

from pathlib import Path
from typing import Any

CHOICES = {
    "model": ("dtype",),
    "data": ("apply_chat_template",),
    "algorithm": ("preset", "loss", "advantage", "ratio", "ratio_against", "aggregation", "equal_rewards", "overlong"),
    "rollout": ("engine",),
    "train": ("schedule",),
    "cluster": ("device", "gpu", "weight_sync"),
}
"""The keys, by section, whose text is one of Trimtab's own words or the name of a function."""


def public_settings(job: dict[str, Any]) -> dict[str, Any]:
    """Returns each section's numbers, switches and choices, and the model's name without the folders above it."""
    public = {name: _of_section(name, section) for name, section in job.items() if isinstance(section, dict)}
    if name := job.get("model", {}).get("name"):
        public["model"]["name"] = _without_folders(name)
    return public


def _of_section(name: str, section: dict[str, Any]) -> dict[str, Any]:
    public = {}
    for key, value in section.items():
        if _is_numeric(value):
            public[key] = value
        elif key in CHOICES.get(name, ()) and isinstance(value, str):
            public[key] = _without_folders(value)
    return public


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def _without_folders(text: str) -> str:
    return Path(text).name if Path(text).is_absolute() else text
