"""Checks, before a resume changes anything, that the job's model is the one that the checkpoints were made from."""

import hashlib
import math
from collections.abc import Iterable
from pathlib import Path

from trainer.config import Lora
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports

SAMPLED_ELEMENTS = 2**18


def check_shapes(checkpoints: Iterable[Path], weights: str, lora: Lora | None) -> None:
    """Compare the model with the first checkpoint that has a readable index. A misfit would otherwise look damaged."""
    with heavy_imports():
        from trainer.checkpoint import stored_shapes
        from trainer.pretrained import trained_shapes

    stored = next(filter(None, map(stored_shapes, checkpoints)), None)
    if stored is None:
        return
    wanted = trained_shapes(weights, lora)
    if differing := sorted(name for name in stored.keys() | wanted.keys() if stored.get(name) != wanted.get(name)):
        before = stored.get(differing[0], "absent")
        now = wanted.get(differing[0], "absent")
        raise InputError(
            f"this job can't resume that run, as its model has another architecture: {len(differing)} weights "
            f"differ, such as {differing[0]}, which was {before} and is now {now}"
        )


def weights_fingerprint(folder: str) -> str:
    """Hash the first rows of every tensor of a model. Moving its folder or dividing it into other files changes
    nothing. Checkpoints store the result, so the formula must never change."""
    from safetensors import SafetensorError, safe_open

    digests = []
    try:
        for path in Path(folder).glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it isn't iterable)
                    tensor = file.get_slice(name)
                    shape = tensor.get_shape()
                    rows = max(1, SAMPLED_ELEMENTS // max(1, math.prod(shape[1:])))
                    sample = tensor[: min(rows, shape[0])] if shape else file.get_tensor(name)
                    digests.append(hashlib.sha256(name.encode() + sample.float().numpy().tobytes()).digest())
    except (OSError, SafetensorError) as error:
        raise InputError(f"model.name: can't read the weights in {folder}: {error}") from error
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
