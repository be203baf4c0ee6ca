"""Converts a run's `Progress` to JSON and back."""

from cattrs import BaseValidationError, transform_error

from trimtab.errors import InputError
from trimtab.live.checkpoints.progress import Progress
from trimtab.live.prompts.history import Record
from trimtab.records.controller_state import Stored, converter, migrated, to_stored


def encode(progress: Progress) -> Stored:
    return to_stored(progress)


def decode(stored: Stored, source: object) -> Progress:
    try:
        return converter.structure(_with_prompt_records(migrated(stored, source)), Progress)
    except BaseValidationError as error:
        causes = "; ".join(transform_error(error, "progress"))
        if "extra fields" in causes:
            raise InputError(f"this release of Trimtab can't resume from {source}: {causes}") from None
        raise ValueError(causes) from None  # the file is damaged, so the checkpoint before it is used


def _with_prompt_records(stored: Stored) -> Stored:
    """An older checkpoint has each prompt's streak of groups with equal rewards, and perhaps the latest reward."""
    position = dict(stored.get("position", {}))
    rewards = dict(stored.get("rewards", {}))
    latest = dict(rewards.pop("equal", ()))
    if streaks := position.pop("history", None):
        position["records"] = [Record.after_equal_groups(row, count, latest.get(row)) for row, count, _ in streaks]
    return stored | {"position": position, "rewards": rewards}
