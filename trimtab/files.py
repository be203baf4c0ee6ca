"""Writes files that another process may be reading."""

import os
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """Replaces a file atomically. A reader sees the old content or the new, even if this process crashes."""
    draft = path.with_name(f".trimtab-{os.getpid()}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
