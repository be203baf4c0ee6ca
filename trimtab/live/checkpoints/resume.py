"""Finds the run that `--resume` means, and checks that the job can continue it. Nothing here changes the run."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.job import Job, Start
from trimtab.config.rate_checks import check_resumed_rate
from trimtab.config.settings import read_settings
from trimtab.config.trainer_settings import lora_of
from trimtab.data.model_files import load_tokenizer, local_weights
from trimtab.errors import InputError
from trimtab.live.checkpoints.changes import Change, Changes
from trimtab.live.checkpoints.progress import BASE_WEIGHTS, TOKEN_IDS, Progress
from trimtab.live.checkpoints.rollbacks import checkpoint_of_alarm
from trimtab.live.checkpoints.same_model import check_shapes, weights_fingerprint
from trimtab.live.checkpoints.store import Checkpoint, CheckpointStore
from trimtab.preflight.checks import CheckedJob
from trimtab.records.lock import lock
from trimtab.records.reading import iter_records, read_summary


def folder_to_resume(job_file: Path, out: Path | None, name: str) -> Path | None:
    """Return the run folder. It is None if `out` has no run yet, so that one command can both start and resume."""
    if out is None:
        own = [job_file.parent] if (job_file.parent / "steps.jsonl").exists() else []
        dated = re.compile(rf"{re.escape(name)}-\d{{8}}-\d{{6}}(-\d+)?")  # as `choose_folder` names them
        found = own or [path for path in Path("runs").glob("*") if dated.fullmatch(path.name)]
        if not found:
            raise InputError(f"there is no run of {job_file} under runs/ to resume; name its folder with --out")
        out = max(found, key=_time_of_last_step)
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    if not (out / "lock").exists():
        raise InputError(f"{out} is not the folder of a run, so there is nothing to resume")
    lock(out).close()
    if (out / "job.toml").exists() and "model" not in read_settings(out / "job.toml"):
        raise InputError(f"{out} holds a simulated run, which can't be resumed")
    if read_summary(out).get("status") == "finished" and not CheckpointStore(out, 0, print).paths():
        raise InputError(f"the run in {out} has finished and kept no checkpoint, so resuming would start it again")
    return out.resolve()


def _time_of_last_step(run: Path) -> float:
    steps = run / "steps.jsonl"
    return steps.stat().st_mtime if steps.exists() else 0


class Resume(NamedTuple):
    """How a run goes on."""

    progress: Progress | None
    changes: Changes
    false_alarm: bool = False
    """Whether it goes on from its last collapse, in place of its latest checkpoint."""
    collapsed: Progress | None = None
    """The state in which it ended, if it first has to go back from there."""
    rate_lowered: bool = False
    """Whether the job's learning rate is lower than the one that the run ended with."""


def plan_resume(
    folder: Path, checked: CheckedJob, start: Start, weights: str, false_alarm: bool, say: Callable[[str], None]
) -> Resume:
    """Choose the state that the run goes on from, and say what differs. `start` is the section as the user gave it."""
    store = CheckpointStore(folder, 0, say)
    job = checked.job
    before = read_settings(folder / "job.toml") if (folder / "job.toml").exists() else {}
    changes = Changes(checked, before)
    latest = checkpoint_of_alarm(folder) if false_alarm else store.peek()
    if latest is None:
        check_may_start_again(folder)
        say("The run has no checkpoint, so it starts again from its first step.")
        return Resume(None, changes)
    progress = latest.progress
    _check_same_run(folder, latest, checked, weights, before, say)
    _warn_of_start(before.get("start", {}), start, progress, say)
    last_rate = (progress.job or before).get("train", {}).get("learning_rate", 0)
    rate_lowered = job.train.learning_rate < last_rate
    _tell(changes.since(progress), job, progress.step, say)
    rules = checked.policy.collapse
    if false_alarm or not progress.health.collapse or not (rules.stop_after_steps or rules.max_rollbacks):
        return Resume(progress, changes, false_alarm)
    good = store.last_good(progress.health.healthy_step)
    return Resume(good.progress if good else None, changes, collapsed=progress, rate_lowered=rate_lowered)


def check_may_start_again(folder: Path) -> None:
    if (folder / "model").exists() and any(iter_records(folder / "steps.jsonl")):
        raise InputError(
            f"the run in {folder} has no usable checkpoint, and starting it again would overwrite its trained model/. "
            "Move that folder away first, or start a new run with it as model.name"
        )


def _check_same_run(
    folder: Path,
    latest: Checkpoint,
    checked: CheckedJob,
    weights: str,
    before: dict[str, Any],
    say: Callable[[str], None],
) -> None:
    job = checked.job
    progress = latest.progress
    progress.check_continues(checked)
    check_shapes([latest.path, *reversed(CheckpointStore(folder, 0, say).paths())], weights, lora_of(job))
    if TOKEN_IDS not in progress.identity:
        _check_ids_by_saved_model(folder / "model", checked)
    if lora_of(job) and BASE_WEIGHTS not in progress.identity:
        _check_base_by_name(before.get("model", {}).get("name", job.model.name), checked, say)
    old_rate = before.get("train", {}).get("learning_rate")
    if (pinned := checked.policy.learning_rate.value) and job.train.learning_rate not in (old_rate, pinned):
        raise InputError(
            f"a new train.learning_rate would have no effect, as the policy's learning_rate.value is {pinned:g}; "
            "change that, or give another --policy"
        )
    found_scale = progress.controller.found_rate_scale
    if effect := check_resumed_rate("train.learning_rate", old_rate, job.train.learning_rate, found_scale):
        say(f"warning: {effect}")


def _check_ids_by_saved_model(saved: Path, checked: CheckedJob) -> None:
    """If a checkpoint has no fingerprint of the tokenizer, the model that the run saved has the tokenizer itself."""
    try:
        before = load_tokenizer(str(saved)).get_vocab() if (saved / "tokenizer_config.json").is_file() else None
    except Exception:  # transformers raises many kinds, and a damaged copy shows nothing
        return
    if before and before != checked.model.tokenizer.get_vocab():
        raise InputError(f"this job can't resume that run: its tokenizer's ids differ from those in {saved}")


def _tell(change: Change, job: Job, step: int, say: Callable[[str], None]) -> None:
    if change.changed:
        listed = "; ".join(f"{key} {old} -> {new}" for key, (old, new) in change.changed.items())
        say(f"The job differs from the one that ran before: {listed}")
    if not change.training_comparable:
        say(f"warning: training rewards after step {step} can't be compared with earlier ones, and won't be")
    if not change.held_out_comparable and job.eval.given:
        say(f"warning: held-out scores start afresh at step {step}. The models that were kept for earlier ones stay")


def _check_base_by_name(name: str, checked: CheckedJob, say: Callable[[str], None]) -> None:
    """A checkpoint of the first release has no fingerprint of the base, but the run's job.toml names the model."""
    if name == checked.job.model.name:
        return
    try:
        before = weights_fingerprint(local_weights(name))
    except InputError:
        say(f"warning: the adapter was trained on {name}, which is gone, so nothing shows that model.name is the same")
        return
    if before != checked.base_fingerprint:
        raise InputError(f"this job can't resume that run: its LoRA adapter was trained on {name}, a different model")


def _warn_of_start(before: dict[str, Any], start: Start, progress: Progress, say: Callable[[str], None]) -> None:
    knobs = progress.knobs._asdict() | {"episodes": progress.controller.episodes}
    for knob, value in start.model_dump(exclude_unset=True).items():
        now = knobs[knob]
        if value not in (before.get(knob), now):
            say(
                f"warning: start.{knob} = {value} is ignored, because a resumed run goes on from its checkpoint, where "
                f'it is {now}. To change it, give [{knob}] mode = "pinned" and a value in the policy'
            )
