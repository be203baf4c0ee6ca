"""Speeds up importing torch and transformers, which make about a million objects that are never freed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keep the garbage collector from ever walking the objects made inside this context. That saves a quarter of the
    imports' time, and most of the time of each collection during a role move."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
