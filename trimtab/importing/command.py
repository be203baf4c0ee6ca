"""Translates a file, checks the job, and writes it with a list of all that it left out."""

import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from trimtab.config.job import Job
from trimtab.config.settings import validated
from trimtab.errors import InputError
from trimtab.importing import trl, verl
from trimtab.importing.draft import UNKNOWN, Draft
from trimtab.importing.source import read_flat

LEFT_OUT_FILE = "left-out.txt"
MOST_NAMED = 8
"""The terminal names this many settings for each reason. The file names all."""
WIDTH = 110


def import_job(path: Path, out: Path, gpus: int | None, without: Collection[str]) -> dict[str, Any]:
    settings = read_flat(path)
    draft = Draft(settings, without)
    if any(name.startswith("actor_rollout_ref.") for name in settings):
        framework, translate = "verl", verl.translate
    elif settings.keys() & {"model_name_or_path", "num_generations", "reward_funcs"}:
        framework, translate = "trl", trl.translate
    else:
        raise InputError(f"{path} has neither verl's actor_rollout_ref nor TRL's model_name_or_path")
    try:
        translate(draft, gpus)
    except InputError:
        _check_refusals(draft, path)  # what can't be imported at all matters more
        raise
    _check_refusals(draft, path)
    if needless := [name for name in without if name not in draft.left_out]:
        raise InputError(f"--without {needless[0]} has no effect, because that setting isn't refused")
    job = validated(Job, draft.job, f"the job from {path}")
    sections = {name: draft.job[name] for name, _ in job if name in draft.job}
    by_reason = _by_reason(draft.left_out)
    listed = "".join(f"{why}:\n" + "".join(f"  {name}\n" for name in names) for why, names in by_reason.items())
    _write(out, {"job.toml": tomlkit.dumps(sections), **draft.files, LEFT_OUT_FILE: listed})
    return {"job": str(out / "job.toml"), "framework": framework, "left_out": draft.left_out, "notes": draft.notes}


def describe(result: dict[str, Any]) -> str:
    job = result["job"]
    reasons = []
    for why, names in _by_reason(result["left_out"]).items():
        shown = names if why == UNKNOWN else names[:MOST_NAMED]
        more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
        reasons.append(f"{why}: {', '.join(shown)}{more}.")
    sections = {f"Left out ({Path(job).with_name(LEFT_OUT_FILE)} names each):": reasons, "To check:": result["notes"]}
    lines = [line for heading, items in sections.items() if items for line in (heading, *map(_item, items), "")]
    return "\n".join([*lines, f"Wrote the job. Check it with: trimtab run {job} --dry-run"])


def _check_refusals(draft: Draft, path: Path) -> None:
    if draft.refused:
        features = "".join(f"\n  - {feature}" for feature in draft.refused.values())
        options = " ".join(f"--without {name}" for name in draft.refused)
        raise InputError(
            f"{path} would train otherwise here, because Trimtab lacks:{features}\nTo import it anyway, add: {options}"
        )


def _by_reason(left_out: Mapping[str, str]) -> dict[str, list[str]]:
    """The reasons with the fewest settings come first, as those are the ones to read."""
    names = defaultdict(list)
    for name, why in left_out.items():
        names[why].append(name)
    return dict(sorted(names.items(), key=lambda item: (item[0] != UNKNOWN, len(item[1]))))


def _item(text: str) -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent="  - ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


def _write(folder: Path, files: Mapping[str, str]) -> None:
    if taken := [name for name in files if (folder / name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}; choose another --out")
    try:
        contents = {name: text.encode() for name, text in files.items()}
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    except (OSError, UnicodeError) as error:
        raise InputError(f"can't write to {folder}: {error}") from error
