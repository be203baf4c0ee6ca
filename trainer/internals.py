"""The private names of torch and `transformers` that the trainer and its weight transports use.

They were checked against torch 2.11, 2.13 and 2.14, and transformers 5.17, 5.19, 5.25 and 5.27. Each is looked up
when it is needed, so a version that lacks one still does whatever can be done without it.
"""

from collections.abc import Callable, Collection
from datetime import timedelta
from importlib import import_module
from typing import Any

KNOWN_TO_WORK = {"torch": "torch>=2.13,<2.15", "transformers": "transformers>=5.19,<5.28"}


class UnsupportedVersion(Exception):
    """An installed library lacks a private name. It is no RuntimeError, which callers take for a failed collective."""


def check_for_rank(on_cuda: bool) -> None:
    """Fail as a rank starts, and not at its first role move or recovery, which may be hours away."""
    _sharding_cache_clearer()
    if on_cuda:
        _group_aborter()


def clear_sharding_cache() -> None:
    """DTensor's cache treats meshes of one size as equal, so a new group would get the old mesh, with the old rank."""
    _sharding_cache_clearer()()


def abort_process_groups() -> None:
    """Abort this process's NCCL groups, and forget them. `destroy_process_group` would wait for their collectives."""
    _group_aborter()()


def set_group_timeout(options: Any, timeout: timedelta) -> None:
    """Set the time-out in the options of a process group that is made without `init_process_group`."""
    _attribute("torch", options, "_timeout")
    options._timeout = timeout


def checkpoint_file_prefix(prefix: str) -> Any:
    """Return the `storage_data` of a `SavePlan` whose files' names start with this. torch would name them by rank."""
    return _from_torch("torch.distributed.checkpoint.filesystem", "_StoragePrefix")(prefix)


def attention_implementation(model: Any) -> str | None:
    return _attribute("transformers", model.config, "_attn_implementation")


def block_class_names(model: Any) -> Collection[str]:
    """Return the names of the classes of the model's blocks, such as its decoder layers."""
    return _attribute("transformers", model, "_no_split_modules") or ()


def _sharding_cache_clearer() -> Callable[[], None]:
    return _from_torch("torch.distributed.tensor.debug", "_clear_sharding_prop_cache")


def _group_aborter() -> Callable[[], None]:
    return _from_torch("torch.distributed.distributed_c10d", "_abort_process_group")


def _from_torch(module: str, name: str) -> Any:
    try:
        return getattr(import_module(module), name)
    except (ModuleNotFoundError, AttributeError) as error:
        raise _unsupported("torch", f"{module}.{name}") from error


def _attribute(library: str, owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise _unsupported(library, f"{type(owner).__name__}.{name}") from error


def _unsupported(library: str, name: str) -> UnsupportedVersion:
    installed = import_module(library).__version__
    return UnsupportedVersion(
        f"{library} {installed} has no {name}, which the trainer needs; install {KNOWN_TO_WORK[library]}"
    )
