"""Implements `trimtab eval`: scores a model on a job's held-out sets, as a run of that job would."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trimtab.config.job import Job, Monitor, with_adapter
from trimtab.config.policy_file import load_policy
from trimtab.errors import InputError, RunError
from trimtab.live.launch import Launch
from trimtab.records.reading import read_records


def evaluate(job_file: Path, overrides: Iterable[str], model: Path | None, out: Path | None) -> dict[str, Any]:
    launch = Launch(job_file, overrides, out, only_evaluates=True)
    if not launch.job.eval.given:
        raise InputError(f"{job_file} has no held-out set; name one with --set eval.path=FILE")
    if model:
        launch.job = _with_model(launch.job, model)
    monitor = Monitor(rollouts_mb=launch.job.monitor.rollouts_mb)  # a run of this job may have its port
    launch.job = launch.job.model_copy(update={"monitor": monitor})
    summary = launch.train(load_policy("default"))
    scores = read_records(launch.path / "evals.jsonl")
    if not scores:
        raise RunError(f"the model has no score: {summary.get('error') or summary['warnings'][-1:] or 'interrupted'}")
    figures = {key: value for key, value in scores[0].items() if key not in ("step", "last_step", "time_s")}
    return figures | {
        "model": str(model or launch.job.model.adapter or launch.job.model.name),
        "run_folder": str(launch.path),
    }


def _with_model(job: Job, folder: Path) -> Job:
    """An adapter goes on the job's own model. A job with LoRA keeps it for a whole model, as that takes less memory."""
    whole = str(folder.resolve())
    if (folder / "adapter_config.json").is_file():
        return with_adapter(job.updated(model={"adapter": whole, "lora_rank": None, "lora_alpha": None}), whole)
    if (folder / "config.json").is_file():
        return job.updated(model={"name": whole, "revision": None, "adapter": None})
    raise InputError(
        f"--model {folder} has neither a config.json nor an adapter_config.json. A run's models are in its model/ and "
        "models/, and `trimtab export` makes one from a checkpoint"
    )
