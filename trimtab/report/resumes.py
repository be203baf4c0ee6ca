"""What a run's resumes changed. A folder from before `resumes.jsonl` has only its earlier jobs to show that."""

import contextlib
from itertools import count, pairwise, takewhile
from pathlib import Path
from typing import Any

from trimtab.config.job import Job
from trimtab.config.settings import read_settings, validated
from trimtab.errors import InputError
from trimtab.live.checkpoints.changes import Change, Changed
from trimtab.records.comparable_scores import NAMED_BY
from trimtab.report.records import Resume

HARMLESS_KEYS = (
    *(
        "train.steps",
        "train.max_groups",
        "train.epochs",
        "train.max_time_s",
        "train.target_",
        "train.checkpoint_",
        "train.keep_",
    ),
    "monitor.",
)
"""These say when a run ends and what it writes, and change nothing in its steps."""


def unrecorded_resumes(folder: Path, recorded: list[Resume]) -> list[Resume]:
    """The changes from `job.1.toml` on to `job.toml` that no record names. Their steps are unknown."""
    earlier = list(takewhile(Path.is_file, (folder / f"job.{number}.toml" for number in count(1))))
    if not earlier:
        return []
    jobs = []
    for path in (*earlier, folder / "job.toml"):
        with contextlib.suppress(InputError):
            jobs.append(_keys(path))
    named = {key for resume in recorded for key in resume.changed}
    resumes = []
    for old, new in pairwise(jobs):
        changed = {key: (old.get(key), new.get(key)) for key in old | new if key not in named}
        changed = {key: values for key, values in changed.items() if _unplaced(values[0]) != _unplaced(values[1])}
        if changed:
            resumes.append(_resume(changed))
    return resumes


def changes_the_steps(resume: Resume) -> bool:
    return not all(key.startswith(HARMLESS_KEYS) for key in resume.changed)


def _resume(changed: Changed) -> Resume:
    renamed: Changed = {what: (None, None) for what, keys in NAMED_BY.items() if changed.keys() & keys}
    record = Change(changed | renamed).record(step=0, evals=0)
    return Resume.model_validate(record | {"step": None, "changed": changed})


def _keys(path: Path) -> dict[str, Any]:
    """A job's values by dotted key. Defaults are filled in, since each release writes more keys."""
    settings = read_settings(path)
    if "model" in settings:
        settings = validated(Job, settings, str(path)).model_dump()
    sections = {name: section for name, section in settings.items() if isinstance(section, dict) and name != "start"}
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _unplaced(value: Any) -> Any:
    """A job has absolute paths, so moving its folder changes them all. Only the files' names are compared."""
    if isinstance(value, dict):
        return {key: _unplaced(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_unplaced(each) for each in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value
