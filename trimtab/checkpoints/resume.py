"""Finds the run that `--resume` means, and says how the job differs from the one that it ran."""

import glob
import json
from pathlib import Path

from trimtab.errors import InputError
from trimtab.inputs.settings import read_settings
from trimtab.job import Job
from trimtab.run_folder import lock


def folder_to_resume(job_file: Path, out: Path | None, name: str) -> Path | None:
    """Return the run folder. It is None if `out` has no run yet, so that one command can both start and resume."""
    if out is None:
        own = [job_file.parent] if (job_file.parent / "steps.jsonl").exists() else []
        found = own or list(Path("runs").glob(f"{glob.escape(name)}-[0-9]*"))
        if not found:
            raise InputError(f"there is no run of {job_file} under runs/ to resume; name its folder with --out")
        out = max(found, key=lambda path: steps.stat().st_mtime if (steps := path / "steps.jsonl").exists() else 0)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    if not (out / "lock").exists():
        raise InputError(f"{out} is not the folder of a run, so there is nothing to resume")
    lock(out).close()
    if (out / "job.toml").exists() and "model" not in read_settings(out / "job.toml"):
        raise InputError(f"{out} holds a simulated run, which can't be resumed")
    if _finished(out) and not any(out.glob("checkpoints/step-*")):
        raise InputError(f"the run in {out} has finished and kept no checkpoint, so resuming would start it again")
    return out.resolve()


def changes_since(folder: Path, job: Job) -> list[str]:
    """List the keys that differ from the last start. `--set` isn't remembered, so a key can change by accident."""
    before = read_settings(folder / "job.toml") if (folder / "job.toml").exists() else None
    return [
        f"{section}.{key} {before.get(section, {}).get(key)} -> {value}"
        for section, values in job.model_dump(exclude={"format_version", "start"}).items()
        for key, value in values.items()
        if before and before.get(section, {}).get(key) != value
    ]


def _finished(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "summary.json").read_text())["status"] == "finished")
    except (OSError, ValueError, KeyError):
        return False
