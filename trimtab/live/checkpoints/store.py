"""The run's `checkpoints/` folder. A checkpoint is written as a draft and then renamed, so it is whole or absent."""

import asyncio
import contextlib
import json
import os
import re
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trimtab.errors import InputError, RunError
from trimtab.live.checkpoints.encoding import decode, encode
from trimtab.live.checkpoints.own_files import new_draft, rename_aside, retire, sweep
from trimtab.live.checkpoints.progress import Progress
from trimtab.records.files import write_whole

FORMAT_VERSION = 1
STATE_FILE = "run.json"
DAMAGE = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError)

BeginTensors = Callable[[Path], Awaitable[Callable[[], Awaitable[int]]]]
"""Starts to write the trainer's tensors. Its result waits for their checksum, or raises OSError."""


class Checkpoint(NamedTuple):
    path: Path
    progress: Progress
    checksum: int
    """The checksum of the trainer's tensors."""

    @property
    def step(self) -> int:
        return self.progress.step


class CheckpointStore:
    def __init__(self, run_folder: Path, keep: int, say: Callable[[str], None]) -> None:
        self._folder = run_folder / "checkpoints"
        self._keep = max(keep, 1)
        self._say = say
        self._begun: list[int] = []
        self._damaged: dict[Path, Path] = {}

    def path(self, step: int) -> Path:
        return step_folder(self._folder, step)

    def steps(self) -> list[int]:
        """Return the steps that a run may go back to, with that of a checkpoint that may still be under way."""
        return sorted({*map(step_of, self.paths()), *self._begun})

    def paths(self) -> list[Path]:
        """Return the checkpoints' folders, oldest first."""
        return step_folders(self._folder)

    def peek(self) -> Checkpoint | None:
        """Return what `latest` would, but change nothing."""
        return self.last_readable(self.paths())

    def last_good(self, healthy_step: int) -> Checkpoint | None:
        return self.last_readable([path for path in self._undoubted() if step_of(path) <= healthy_step])

    def _undoubted(self) -> list[Path]:
        """A checkpoint from a dip is no good, even if the run came back from it, or seemed to for a lucky step."""
        found = (self.last_readable([path]) for path in self.paths())
        healths = {each.path: each.progress.health for each in found if each}
        return [path for path, health in healths.items() if not (health.alarm or health.doubted_steps)]

    @staticmethod
    def last_readable(paths: Sequence[Path]) -> Checkpoint | None:
        for path in reversed(paths):
            with contextlib.suppress(*DAMAGE):
                return _read(path)
        return None

    def amend(self, path: Path, progress: Progress) -> None:
        """Replace the state that goes with a checkpoint's tensors."""
        state = json.loads((path / STATE_FILE).read_text()) | {"progress": encode(progress)}
        write_whole(path / STATE_FILE, json.dumps(state, default=np.generic.item).encode())

    def latest(self) -> Checkpoint | None:
        """Return the newest checkpoint whose files look whole. Its tensors are checked later, as they load."""
        for path in reversed(self.paths()):
            try:
                return _read(path)
            except DAMAGE as error:
                self.set_aside(path, str(error))
        if len(list(self._folder.glob("*.damaged-*"))) > 1:  # so many points to a fault in the storage
            raise InputError(f"every checkpoint in {self._folder} is damaged; to start the run again, remove them")
        return None

    def checksum_of(self, path: Path) -> int:
        """Raises ValueError if the checkpoint is damaged."""
        try:
            return _read(path).checksum
        except DAMAGE as error:
            raise ValueError(str(error)) from None

    def latest_bytes(self) -> int:
        return sum(file.lstat().st_size for path in self.paths()[-1:] for file in path.iterdir())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._folder.parent).free

    def leaves_no_room_for_a_model(self) -> bool:
        """The weights are a third of a checkpoint, and the rest is Adam's state."""
        return self.free_bytes() < self.latest_bytes() / 2

    def remove_all(self) -> None:
        for path in self.paths():
            self._retire(path)
        sweep(self._folder)
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def undo_after(self, step: int, why: str) -> dict[Path, Path]:
        """Set aside the checkpoints after this step, and return the new name of each."""
        return {path: rename_aside(path, why) for path in self.paths() if step_of(path) > step}

    def outdated(self, healthy_step: int | None = None) -> list[Path]:
        """Return the oldest checkpoints, which need not be kept. With `healthy_step`, spare the newest that is known to
        be good, and the one after it, which is the next that may prove good.

        A checkpoint is known to be good if it was written while the reward was near its best, and its own samples then
        kept it there. So up to three are kept beyond `train.keep_checkpoints`: those two, and the newest.
        """
        spared: list[Path] = []
        if healthy_step is not None:
            undoubted = self._undoubted()
            good = [path for path in undoubted if step_of(path) <= healthy_step]
            spared = [*good[-1:], *undoubted[len(good) :][:1]]
        paths = self.paths()
        asked_for = [path for path in paths if not self._is_guard(path)]
        kept = {*asked_for[-self._keep :], *paths[-1:], *spared}
        return [old for old in paths if old not in kept]

    def _is_guard(self, path: Path) -> bool:
        checkpoint = self.last_readable([path])
        return bool(checkpoint and checkpoint.progress.is_guard)

    def set_aside(self, path: Path, cause: str) -> None:
        aside = rename_aside(path, "damaged")
        self._damaged[path] = aside
        before = self.paths()[-1].name if self.paths() else "the start of the run"
        self._say(f"warning: checkpoint {path.name} is damaged ({cause}). It is kept as {aside.name}; using {before}.")

    def put_back_damaged(self) -> None:
        """Give the checkpoints that this process has set aside their names again."""
        for path, aside in self._damaged.items():
            aside.rename(path)

    async def begin(
        self, progress: Callable[[], Progress], begin_tensors: BeginTensors, healthy_step: int | None = None
    ) -> Callable[[], Awaitable[None]]:
        """Start a checkpoint of the present state. The result waits for its end, and then prunes the others.

        Only one may be under way at a time.
        """
        draft = new_draft(self._folder)
        await self._sweep()
        with self._explaining(draft):
            self._folder.mkdir(exist_ok=True)
            state = progress()
            self._begun = [state.step]
            draft.mkdir()
            checksum = await begin_tensors(draft)

        async def finish() -> None:
            with self._explaining(draft):
                _commit(draft, state, await checksum())
            self._begun = []
            for old in self.outdated(healthy_step):
                self._retire(old)
            await self._sweep()

        return finish

    async def _sweep(self) -> None:
        """Delete drafts and pruned checkpoints. That can take minutes, so it is kept off the driver's loop."""
        await asyncio.to_thread(sweep, self._folder)

    def _retire(self, checkpoint: Path) -> None:
        own: list[str] = []
        with contextlib.suppress(OSError, *DAMAGE):
            own = [*json.loads((checkpoint / STATE_FILE).read_text())["files"], STATE_FILE]
        if aside := retire(checkpoint, own):
            self._say(f"warning: what Trimtab didn't write in checkpoints/{checkpoint.name} is kept in {aside.name}")

    @contextlib.contextmanager
    def _explaining(self, draft: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            free_gb = self.free_bytes() / 1e9
            shutil.rmtree(draft, ignore_errors=True)
            last = f"{self.paths()[-1].name} is whole" if self.paths() else "There is no earlier one"
            raise RunError(
                f"can't write a checkpoint in {self._folder}, where {free_gb:.3f} GB were left: "
                f"{error.strerror or error}. {last}; make room, and carry on with --resume"
            ) from error


def step_folder(parent: Path, step: int) -> Path:
    return parent / f"step-{step:06}"


def step_folders(parent: Path) -> list[Path]:
    """Return the checkpoints or the models in a folder, oldest first, without those that were set aside."""
    found = [path for path in parent.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _commit(draft: Path, progress: Progress, checksum: int) -> None:
    files = {file.name: file.stat().st_size for file in draft.iterdir()}
    state = {"format_version": FORMAT_VERSION, "files": files, "checksum": checksum, "progress": encode(progress)}
    (draft / STATE_FILE).write_text(json.dumps(state, default=np.generic.item))
    for path in (draft / STATE_FILE, draft):
        _sync(path)
    draft.rename(step_folder(draft.parent, progress.step))
    _sync(draft.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _read(path: Path) -> Checkpoint:
    try:
        state = json.loads((path / STATE_FILE).read_text())
    except FileNotFoundError:
        raise
    except OSError as error:
        raise InputError(f"can't read the checkpoint {path}: {error.strerror}") from error
    if state["format_version"] != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {state['format_version']!r}; upgrade Trimtab to resume from it")
    for name, size in state["files"].items():
        found = (path / name).stat().st_size
        if found != size:
            raise ValueError(f"{name} has {found} bytes of {size}")
    return Checkpoint(path, decode(state["progress"], path), state["checksum"])
