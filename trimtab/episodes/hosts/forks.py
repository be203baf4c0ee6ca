"""A child that the user's code has forked may come back into ours. It must end there, and never serve another call."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import NoReturn, TypeVar

from trimtab.config.user_code.errors import BadCode, describe
from trimtab.episodes.hosts.protocol import reply_line

Result = TypeVar("Result")

ANSWERING: ContextVar[tuple[int, int]] = ContextVar("answering")
"""The id of the call that a task answers, and the file descriptor for its reply."""


def failing_if_a_fork_escapes(work: Callable[[], Result]) -> Callable[[], Result]:
    """Wrap the work of the present call. A child may exit, but one that raises or returns fails the call."""
    host = os.getpid()
    call_id, replies = ANSWERING.get()

    def end_child(error: BaseException) -> NoReturn:
        if isinstance(error, SystemExit):
            if isinstance(error.code, int):
                os._exit(error.code)
            os._exit(1 if error.code else 0)
        os.write(replies, reply_line(call_id, error=f"in a process that it forked: {describe(error)}"))
        os._exit(1)

    def guarded() -> Result:
        try:
            result = work()
        except BaseException as error:
            if os.getpid() != host:
                end_child(error)
            raise
        if os.getpid() != host:
            end_child(BadCode("it returned, where it should have called os._exit"))
        return result

    return guarded
