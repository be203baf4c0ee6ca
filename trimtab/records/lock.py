"""The lock that a run holds on its folder, so that only one process at a time writes there."""

import contextlib
import fcntl
from pathlib import Path

from trimtab.errors import InputError

LOCK_WAIT_S = 1.0  # `trimtab report` takes the lock for an instant, to see whether the run is live


def lock(path: Path) -> contextlib.ExitStack:
    """Takes an flock on the folder's `lock` file, until the result is closed or the process ends. The file stays."""
    from filelock import FileLock, Timeout

    release = contextlib.ExitStack()
    try:
        release.enter_context(FileLock(path / "lock", LOCK_WAIT_S, thread_local=False, preserve_lock_file=True))
    except Timeout:
        raise InputError(f"another run is using {path}; stop it first, or choose another folder with --out") from None
    except OSError as error:
        raise InputError(f"can't lock {path}: {error.strerror}") from error
    return release


def is_locked(path: Path) -> bool:
    """Says whether a run is using the folder. A run holds its lock until its process ends, however it ends."""
    try:
        with (path / "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
