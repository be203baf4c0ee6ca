"""Starts a run folder from another run's checkpoint. The fork then goes on as a resume would, with its own job."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from trimtab.errors import InputError
from trimtab.live.checkpoints.own_files import link_or_copy
from trimtab.live.checkpoints.store import Checkpoint, CheckpointStore, step_of
from trimtab.records.reading import FORK, iter_records
from trimtab.records.run_folder import REWOUND, ROLLOUTS

COPIED = ("job.toml", "policy.toml", "start.npz")


def checkpoint_to_fork(run: Path, step: int | None) -> Checkpoint:
    """By default it is the latest one that isn't from a collapse."""
    if not (run / "steps.jsonl").is_file():
        raise InputError(f"--from {run} is not the folder of a run: it has no steps.jsonl")
    store = CheckpointStore(run, 0, print)
    paths = store.paths()
    found = store.last_readable([path for path in paths if step in (None, step_of(path))])
    if found and found.progress.health.collapse:
        if step is not None:
            raise InputError(f"{run} had collapsed by step {step}; leave out --from-step for its last good checkpoint")
        found = store.last_good(found.progress.health.healthy_step)
    if not found:
        asked = "good checkpoint" if step is None else f"whole checkpoint of step {step}"
        raise InputError(
            f"{run} has no {asked}; it kept {', '.join(str(step_of(path)) for path in paths) or 'none'}. "
            "To keep more in another run, raise train.keep_checkpoints"
        )
    return found


def check_is_fork_of(folder: Path, source: Path) -> None:
    if [each["run"] for each in iter_records(folder / FORK)] != [str(source.resolve())]:
        raise InputError(f"--resume would go on with {folder}, which is no fork of {source}; name the fork with --out")


@contextlib.contextmanager
def forked(checkpoint: Checkpoint, out: Path) -> Iterator[None]:
    """Fill `out`, which must be empty or absent. If the block refuses the job, `out` is left as it was."""
    run = checkpoint.path.parents[1].resolve()
    if run in out.parents:
        raise InputError(f"--out is inside {run}, which a fork leaves as it is; choose another")
    existed = out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "lock").touch(exist_ok=False)  # of two commands that chose one folder, only one goes on
    except OSError as error:
        raise InputError(f"can't start a fork in {out}: {error.strerror}; choose another with --out") from error
    try:
        try:
            _copy(run, checkpoint, out)
        except OSError as error:
            raise InputError(f"can't fork {checkpoint.path} into {out}: {error}") from error
        yield
    except BaseException:
        shutil.rmtree(out, ignore_errors=True)
        if existed:
            out.mkdir(exist_ok=True)
        raise


def _copy(run: Path, checkpoint: Checkpoint, out: Path) -> None:
    progress = checkpoint.progress
    (out / ROLLOUTS).mkdir()
    for name in COPIED:
        if (run / name).exists():
            shutil.copyfile(run / name, out / name)
    for name in REWOUND:
        if (run / f"{name}.jsonl").exists():
            os.truncate(shutil.copyfile(run / f"{name}.jsonl", out / f"{name}.jsonl"), progress.records.get(name, 0))
    if rollbacks := list(islice(iter_records(run / "rollbacks.jsonl"), progress.controller.rollbacks)):
        (out / "rollbacks.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in rollbacks))
    for file in iter_records(out / f"{ROLLOUTS}.jsonl"):
        if (path := run / ROLLOUTS / Path(file["file"]).name).exists():
            link_or_copy(path, out / ROLLOUTS / path.name)
    shutil.copytree(checkpoint.path, out / "checkpoints" / checkpoint.path.name, copy_function=link_or_copy)
    (out / FORK).write_text(json.dumps({"run": str(run), "step": progress.step}) + "\n")
