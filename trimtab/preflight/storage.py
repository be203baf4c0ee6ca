"""Warns at the start of a run if the disk or Ray's object store will be too small for it."""

import shutil
from pathlib import Path

from trimtab.config.job import DEFAULT_STEPS
from trimtab.preflight.checks import CheckedJob

CHECKPOINT_BYTES = 12
MODEL_BYTES = 4
"""For each trained parameter."""


def trained_parameters(checked: CheckedJob) -> float:
    """It is 0 for a model whose shape isn't known."""
    shape = checked.model.shape
    rank = checked.job.model.lora_rank
    if not shape:
        return 0
    return shape.adapter_parameters(rank) if rank else shape.parameters


def storage_warnings(checked: CheckedJob, run_folder: Path, store_bytes: float) -> list[str]:
    """`store_bytes` is the size of the smallest object store among the nodes."""
    trained = trained_parameters(checked)
    if not trained:
        return []
    job = checked.job
    warnings = []
    count = max(job.train.keep_checkpoints, 1) + 1  # an old one goes only once the new one is whole
    models = 1 + _kept_models(checked)
    needed = trained * (count * CHECKPOINT_BYTES + models * MODEL_BYTES)
    written = [*run_folder.glob("checkpoints/*/*"), *run_folder.glob("models/*/*")]
    room = shutil.disk_usage(run_folder).free + sum(each.stat().st_size for each in written)
    if needed > room:
        warnings.append(
            f"{count} checkpoints and {'the model' if models == 1 else f'{models} models'} need {needed / 1e9:.3g} GB, "
            f"and the run folder's disk has room for {room / 1e9:.3g} GB; make room, or lower train.keep_checkpoints"
            + (", or keep fewer models" if models > 1 else "")
        )
    weight_bytes = 2 if job.model.dtype == "bfloat16" else 4
    published = 2 * trained * weight_bytes
    if published > store_bytes:
        warnings.append(
            f"two versions of the weights take {published / 1e9:.3g} GB, and a node's object store holds "
            f"{store_bytes / 1e9:.3g} GB, so Ray will spill them to disk; give the node a larger /dev/shm"
        )
    return warnings


def _kept_models(checked: CheckedJob) -> int:
    """Those that `models/` will hold if the batch stays as it starts. A new best one is written before the old goes."""
    job = checked.job
    train = job.train
    ends = train.steps, (checked.max_groups or 0) // job.start.batch_groups
    steps = min(filter(None, ends), default=DEFAULT_STEPS)
    every = train.keep_model_every_steps
    return (steps // every if every else 0) + (2 if train.keep_best and job.eval.given else 0)
