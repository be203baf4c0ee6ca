"""Starts a run from Python."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from trimtab.config.study_address import STUDY_VARIABLE
from trimtab.errors import InputError, RunError

Where = str | os.PathLike[str]


def run(
    job: Where | Mapping[str, Any],
    *,
    policy: Where | None = None,
    out: Where | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    study: str | None = None,
    false_alarm: bool = False,
) -> dict[str, Any]:
    """Train as `trimtab run` does, and return the summary. `overrides` maps keys like `train.steps` to values.

    The run gets a process of its own, because a private Ray cluster has to be set up before Ray is imported.
    Progress goes to standard error. Ctrl-C lets the run write a checkpoint, and is then raised here.

    `job` is a file, or a dict of its sections. A dict may have a `datasets.Dataset` or a DataFrame for a path, and a
    function or a class for a `FILE.py:NAME`. Those are written to a folder beside the run's, whose name ends in
    `-inputs`.
    """
    if isinstance(job, Mapping):
        from trimtab.python_job import job_file

        if resume and out is None:
            raise InputError("to resume a job that is a dict, name its run's folder as out")
        folder = Path(out or f"runs/python-{datetime.now():%Y%m%d-%H%M%S}").resolve()
        with job_file(job, folder.with_name(f"{folder.name}-inputs")) as file:
            options: dict[str, Any] = {"overrides": overrides, "resume": resume, "false_alarm": false_alarm}
            return run(file, policy=policy, out=folder, study=study, **options)
    arguments = command(job, policy=policy, out=out, overrides=overrides, resume=resume, false_alarm=false_alarm)
    status, output = _outlast_interrupts(arguments, os.environ | ({STUDY_VARIABLE: study} if study else {}))
    result: dict[str, Any] = json.loads(output or "{}")
    if status == 2:
        raise InputError(result.get("error", "bad arguments"))
    if not result or "error" in result:
        raise RunError(result.get("error", f"the run's process ended with status {status}"))
    return result


def command(
    job: Where,
    *,
    policy: Where | None = None,
    out: Where | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    false_alarm: bool = False,
) -> list[str]:
    arguments = [sys.executable, "-P", "-m", "trimtab", "run", "--json"]
    arguments += [flag for flag, given in (("--resume", resume), ("--false-alarm", false_alarm)) if given]
    arguments += [f"--{key}={os.fspath(path)}" for key, path in (("policy", policy), ("out", out)) if path is not None]
    for key, value in (overrides or {}).items():
        if value is None:
            raise InputError(f"the override of {key} is None, which a job file can't hold; leave it out")
        arguments.append(f"--set={key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}")
    return [*arguments, "--", os.fspath(job)]


def _outlast_interrupts(arguments: list[str], environment: Mapping[str, str]) -> tuple[int, str]:
    """Run the command to its end. `subprocess.run` would kill it just after Ctrl-C, before it had saved anything."""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment, process_group=0) as process:
        interrupt = None
        while True:
            try:
                output, _ = process.communicate()
                break
            except KeyboardInterrupt as error:
                interrupt = error
                process.terminate()
    if interrupt:
        raise interrupt
    return process.returncode, output
