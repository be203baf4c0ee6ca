"""Keeps in the run folder what the trainer marked of its starting weights, so that a resume can measure from them."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainer.distance import Response, Start
from trimtab.records.files import write_whole

TABLES = ("choices", "logprobs", "weights")


class StartFile:
    """The distance is only a figure to look at, so a fault of this file never ends a run."""

    def __init__(self, run_folder: Path, say: Callable[[str], None]) -> None:
        self._path = run_folder / "start.npz"
        self._say = say

    def read(self) -> Start | None:
        try:
            with self._path.open("rb") as file, np.load(file) as stored:
                numbers = range(stored["responses"])
                responses = [Response(stored[f"tokens_{i}"], stored[f"compared_{i}"]) for i in numbers]
                return Start(responses, float(stored["temperature"]), *(stored[name] for name in TABLES))
        except FileNotFoundError:
            return None
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            self._say(f"warning: {self._path} can't be read ({error}), so kl_from_start won't be measured")
            return None

    def replace(self, start: Start | None) -> None:
        """An earlier file goes in any case, since it may describe other weights."""
        try:
            self._path.unlink(missing_ok=True)
            if start:
                write_whole(self._path, _encoded(start))
        except OSError as error:
            self._say(f"warning: can't write {self._path} ({error.strerror}), so a resume won't measure kl_from_start")


def _encoded(start: Start) -> bytes:
    arrays = {name: getattr(start, name) for name in TABLES}
    for number, response in enumerate(start.responses):
        arrays |= {f"tokens_{number}": response.tokens, f"compared_{number}": response.compared}
    content = io.BytesIO()
    np.savez(content, responses=len(start.responses), temperature=start.temperature, **arrays)
    return content.getvalue()
