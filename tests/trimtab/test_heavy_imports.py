import gc
import weakref

from trimtab.heavy_imports import heavy_imports


class Model:
    def __init__(self):
        self.itself = self


def test_imports_that_were_made_before_dont_keep_what_exists_from_being_freed():
    model = Model()
    reference = weakref.ref(model)
    with heavy_imports():
        import json  # noqa: F401
    del model
    gc.collect()
    assert reference() is None
