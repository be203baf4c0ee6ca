"""Makes the files through which the members of a process group meet, in the run folder that every node shares."""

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
        """Make a file with a new name, so that a process that comes late can't join the wrong process group."""
        if purpose in self._latest:
            self._latest[purpose].unlink(missing_ok=True)
        self._latest[purpose] = self._folder / f"{purpose}-{secrets.token_hex(6)}"
        self._latest[purpose].touch()
        return str(self._latest[purpose])

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
