"""Speeds up importing torch and transformers, which make about a million objects that are never freed."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keep the garbage collector from ever walking the objects made inside this context. That saves a quarter of the
    imports' time, and most of the time of each collection during a role move.

    Everything else that exists is frozen with them and is never freed, so this is done only if something was imported.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
