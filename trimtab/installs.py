"""Tells the light install, `trimtab-control`, from the whole product."""

from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.errors import InputError

WHOLE_PRODUCT = (
    "This is the light install, trimtab-control. For the whole of Trimtab, run `pip install .` in a clone, in an "
    "environment of its own"
)


def is_light() -> bool:
    """The light install's environment may well have torch and Ray, but in another framework's versions."""
    from importlib.metadata import distributions

    return any(distributions(name="trimtab-control")) and not any(distributions(name="trimtab"))


def require_whole_product(what: str) -> None:
    if is_light():
        raise InputError(f"{what} needs Trimtab's own trainer and its libraries. {WHOLE_PRODUCT}")


@contextmanager
def naming_what_is_missing() -> Iterator[None]:
    """Some inputs make a light command need a heavy library, as a job file does `plan`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not is_light():
            raise
        raise InputError(f"this needs {error.name}. {WHOLE_PRODUCT}") from None
