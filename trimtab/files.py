"""Files that someone may be reading while they are written."""

import os
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one, and never a part of either."""
    draft = path.with_name(f".trimtab-{os.getpid()}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
