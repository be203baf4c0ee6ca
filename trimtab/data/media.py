"""Recognises the images, video and audio that a row gives the model, since Trimtab trains on text alone."""

import re
from typing import Any

MEDIA_COLUMNS = frozenset({"image", "images", "video", "videos", "audio", "audios"})
"""The columns that verl and TRL show to the model."""
MEDIA_TEXT = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|avi|mkv|webm|wav|mp3|flac|ogg|m4a)\b"  # a file's name
    r"|^(https?://|data:|[a-z0-9+/]{100})"  # an address, or base64
    r"|['\"]bytes['\"]:",  # a Hugging Face feature, in a CSV cell
    re.IGNORECASE,
)


def holds_media(cell: Any) -> bool:
    """A blank cell is not media, and neither is other text, such as the name of a container's image."""
    if isinstance(cell, str):
        return bool(MEDIA_TEXT.search(cell))
    if isinstance(cell, list | dict):
        members = list(cell.values()) if isinstance(cell, dict) else cell
        has_samples = isinstance(cell, list) and len(cell) > 1 and isinstance(cell[0], int | float)
        return has_samples or any(map(holds_media, members))
    return bool(cell) if isinstance(cell, bytes) else not isinstance(cell, int | float | None)
