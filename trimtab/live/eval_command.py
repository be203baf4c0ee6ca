"""Implements `trimtab eval`: scores a model on a job's held-out sets, as a run of that job would."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trimtab.config.job import Job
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
    summary = launch.train(load_policy("default"))
    scores = read_records(launch.path / "evals.jsonl")
    if not scores:
        raise RunError(f"the model has no score: {summary.get('error') or summary['warnings'][-1:] or 'interrupted'}")
    figures = {key: value for key, value in scores[0].items() if key not in ("step", "last_step", "time_s")}
    return figures | {"model": str(model or launch.job.model.name), "run_folder": str(launch.path)}


def _with_model(job: Job, folder: Path) -> Job:
    """An adapter goes on the job's own model."""
    whole = str(folder.resolve())
    no_lora = {"lora_rank": None, "lora_alpha": None, "merge_lora": False}
    if (folder / "adapter_config.json").is_file():
        return job.updated(model=no_lora | {"adapter": whole})
    if (folder / "config.json").is_file():
        return job.updated(model=no_lora | {"name": whole, "revision": None, "adapter": None})
    raise InputError(
        f"--model {folder} has neither a config.json nor an adapter_config.json. A run's models are in its model/ and "
        "models/, and `trimtab export` makes one from a checkpoint"
    )
