"""Writes a job with the settings that `plan` found best."""

import math
from pathlib import Path
from typing import Any

import tomlkit

from controller.model.goodput import ideal_rate_scale
from trimtab.config.job import DEFAULT_STEPS, Job
from trimtab.errors import InputError
from trimtab.simulation.planning.job_scenario import NOISE_SCALES
from trimtab.simulation.planning.job_slots import USUAL_GPU
from trimtab.simulation.planning.plan import Option


def check_is_new(out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} already exists; choose another file with --out")


def write_planned(job: Job, best: Option, yours: Option, out: Path) -> dict[str, list[Any]]:
    """Return each key that changes, with its value before and after. Keys that the job doesn't set stay unset."""
    sections = job.model_dump(exclude_unset=True, exclude_none=True)
    changes = {}
    for key, value in _planned_values(job, best, yours).items():
        section, name = key.split(".")
        if value != (before := getattr(getattr(job, section), name)):
            changes[key] = [before, value]
            sections.setdefault(section, {})[name] = value
            if value is None:
                del sections[section][name]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            tomlkit.dump({name: keys for name, keys in sections.items() if keys}, file)
    except OSError as error:
        raise InputError(f"can't write {out}: {error.strerror}") from None
    return changes


def _planned_values(job: Job, best: Option, yours: Option) -> dict[str, Any]:
    """The job's ends move so that it does as much learning as before.

    A smaller batch gets a lower rate. A larger one keeps the job's, as nothing has been measured that supports a rise,
    and gets more steps to make up for that.
    """
    train = job.train
    width = best["gpus_per_slot"]
    growth = best["batch_groups"] / job.start.batch_groups
    ideal = ideal_rate_scale(NOISE_SCALES[1], job.start.batch_groups, float(best["batch_groups"]))
    followed = min(1.0, 1 / ideal)
    steps = best["steps"] / yours["steps"] / (followed * (2 - followed))
    values = {f"start.{knob}": best[knob] for knob in ("batch_groups", "max_staleness", "concurrency")}
    values["start.trainers"] = best["trainers"] if best["samplers"] else None
    values["start.colocated"] = None if best["samplers"] else True
    values |= {"cluster.slots": best["gpus"] // width, "cluster.gpus_per_slot": width}
    values["cluster.min_trainers"] = math.ceil(job.cluster.min_trainers * job.cluster.gpus_per_slot / width)
    if job.cluster.device == "cpu":  # a plan is for GPUs
        values |= {"cluster.device": "cuda", "cluster.cpu_share": None, "cluster.gpu": job.cluster.gpu or USUAL_GPU}
    if growth < 1:
        values["train.learning_rate"] = float(f"{train.learning_rate * ideal:.3g}")
    if train.max_groups:
        values["train.max_groups"] = math.ceil(train.max_groups * steps * growth)
    if train.epochs:
        values["train.epochs"] = float(f"{train.epochs * steps * growth:.3g}")
    if train.steps or not (train.has_length or train.target_reward is not None):
        values["train.steps"] = math.ceil((train.steps or DEFAULT_STEPS) * steps)
    return values
