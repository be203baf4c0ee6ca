"""Caches slow results on disk. An entry is reused only while the scenario and the source code are unchanged."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trimtab.simulation.scenario import Scenario

SOURCES = (
    "controller/**/*.py",
    "trimtab/config/job.py",
    "trimtab/scheduling/*.py",
    "trimtab/simulation/**/*.py",
    "trainer/*.py",
)


def cached(scenario: Scenario, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    digest = hashlib.sha256(scenario.model_dump_json().encode())
    root = Path(__file__).parents[2]
    for pattern in SOURCES:
        for file in sorted(root.glob(pattern)):
            digest.update(file.read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "trimtab" / f"{digest.hexdigest()[:32]}-{name}.json"
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(path.read_text()))
    result = compute()
    with contextlib.suppress(OSError):  # without a writable cache, the next call just computes it again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return result
