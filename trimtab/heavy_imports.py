"""torch and transformers make about a million objects as they load, and keep them all."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Keeps the garbage collector from walking those, now and later. It saves a quarter of the time of the imports,
    and most of that of each collection in a role move."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
