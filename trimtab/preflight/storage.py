"""Warns at the start of a run if the disk or Ray's object store will be too small for it."""

import shutil
from pathlib import Path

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
    needed = trained * (count * CHECKPOINT_BYTES + MODEL_BYTES)
    room = shutil.disk_usage(run_folder).free + sum(each.stat().st_size for each in run_folder.glob("checkpoints/*/*"))
    if needed > room:
        warnings.append(
            f"{count} checkpoints and the model need {needed / 1e9:.3g} GB, and the run folder's disk has room for "
            f"{room / 1e9:.3g} GB; make room, or lower train.keep_checkpoints"
        )
    weight_bytes = 2 if job.model.dtype == "bfloat16" else 4
    published = 2 * trained * weight_bytes
    if published > store_bytes:
        warnings.append(
            f"two versions of the weights take {published / 1e9:.3g} GB, and a node's object store holds "
            f"{store_bytes / 1e9:.3g} GB, so Ray will spill them to disk; give the node a larger /dev/shm"
        )
    return warnings
