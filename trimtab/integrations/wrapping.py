"""Steps into one object of another framework, and leaves its class as it is."""

from collections.abc import Callable
from typing import Any

ALARM_LEVELS = {None: 0.0, "warning": 1.0, "collapse": 2.0}
"""The values of `trimtab/alarm` in a framework's own log."""
FLOOR_EVERY_PROBES = 4
LAST_BIT = 2**-7
"""The smallest relative change of a bfloat16."""


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Have `wrapper` called in place of one of the owner's methods. It gets that method as its first argument."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: wrapper(method, *arguments, **named))


def nudge_embeddings(model: Any) -> Any:
    """Change the model's input by one bit, until the returned handle is removed.

    In 16 bits, the least change makes every later number round differently, which looks like an update. The KL that
    this causes is the floor under the KL of a real one.
    """
    return model.get_input_embeddings().register_forward_hook(lambda _, __, output: output * (1 + LAST_BIT))
