"""The files through which a group's processes find each other. They are in the run folder, which every node sees."""

import secrets
import shutil
from pathlib import Path


class Rendezvous:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / ".rendezvous"
        self.remove()
        self._folder.mkdir()
        self._latest: dict[str, Path] = {}

    def next_file(self, purpose: str) -> str:
        """A name is never used twice, so a process that comes late can't meet the wrong group."""
        if purpose in self._latest:
            self._latest[purpose].unlink(missing_ok=True)
        self._latest[purpose] = self._folder / f"{purpose}-{secrets.token_hex(6)}"
        self._latest[purpose].touch()
        return str(self._latest[purpose])

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
