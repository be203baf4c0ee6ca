"""What passes between a supervisor and a host, the process that runs the user's code.

The supervisor sends the host's `Settings`, and then calls. A call names its method by a pickled reference. Arguments
and results cross as JSON, so that neither side has to import the other's classes. Each reply is a line with the `id`
of its call, in any order. The first, with id 0, says what the rewards take.
"""

import asyncio
import json
import pickle
import struct
from collections.abc import Awaitable, Callable
from typing import Any, BinaryIO, NamedTuple, Protocol

from trimtab.config.user_code.errors import RewardError
from trimtab.episodes.hosts.main_thread import MainThread

LENGTH = struct.Struct("!Q")


class Service:
    """The object in a host whose coroutines the supervisor calls. They run on an event loop beside the main thread."""

    arguments: list[str]
    """The names of the arguments that the rewards take."""

    async def ping(self) -> None:
        """Show that the loop isn't blocked."""

    async def close_all(self) -> None:
        """Release whatever is open, because the process is about to end."""


class Settings(Protocol):
    @property
    def patience_s(self) -> float:
        """The longest that the user's code may keep the whole process waiting."""

    @property
    def closing_s(self) -> float:
        """How long `Service.close_all` may take."""

    @property
    def failure(self) -> type[RewardError]:
        """The error that callers get if the host fails."""

    def load(self, main_thread: MainThread) -> Service:
        """Load the user's code. This runs in the host, on its main thread."""


class Call(NamedTuple):
    id: int
    method: Callable[..., Awaitable[Any]]
    arguments: str


def packed(message: Settings | Call) -> bytes:
    body = pickle.dumps(message)
    return LENGTH.pack(len(body)) + body


def read_settings(pipe: BinaryIO) -> Settings:
    """No call is sent before the host has answered this, so none can be left in the pipe's buffer."""
    (length,) = LENGTH.unpack(pipe.read(LENGTH.size))
    return pickle.loads(pipe.read(length))


async def read_call(pipe: asyncio.StreamReader) -> Call:
    (length,) = LENGTH.unpack(await pipe.readexactly(LENGTH.size))
    return pickle.loads(await pipe.readexactly(length))


def reply_line(call_id: int, **fields: Any) -> bytes:
    return f"{json.dumps({'id': call_id, **fields})}\n".encode()
