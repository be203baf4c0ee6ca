"""A host's program. It answers its supervisor's calls until standard input ends, and then closes what is open."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
from typing import BinaryIO

from trimtab.config.user_code.errors import Hung, RewardDeclined, describe
from trimtab.config.user_code.loading import USERS_FOLDERS
from trimtab.episodes.hosts import forks
from trimtab.episodes.hosts.keeper import STOP_SIGNALS
from trimtab.episodes.hosts.main_thread import MainThread, default_sigint, ignore_signal
from trimtab.episodes.hosts.protocol import Call, Service, read_call, read_settings, reply_line
from trimtab.own_packages import prefer_users_modules

LAST_REPLY_S = 0.1


class Server:
    def __init__(self, service: Service, main_thread: MainThread, replies: BinaryIO, closing_s: float) -> None:
        self._service = service
        self._main_thread = main_thread
        self._replies = replies
        self._closing_s = closing_s
        self._answering: set[asyncio.Task[None]] = set()
        self._ending = False

    def run(self, calls: BinaryIO) -> None:
        try:
            asyncio.new_event_loop().run_until_complete(self._serve(calls))
        finally:
            os._exit(0)  # with any thread that is stuck; the keeper ends the processes that are left

    async def _serve(self, calls: BinaryIO) -> None:
        reading = asyncio.create_task(self._read(calls))
        stuck = asyncio.create_task(self._main_thread.stuck.wait())
        await asyncio.wait([reading, stuck], return_when=asyncio.FIRST_COMPLETED)
        reading.cancel()
        self._ending = True
        await asyncio.wait([asyncio.create_task(self._service.close_all())], timeout=self._closing_s)
        if self._answering:
            await asyncio.wait(self._answering, timeout=LAST_REPLY_S)

    async def _read(self, calls: BinaryIO) -> None:
        reader = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), calls)
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                task = asyncio.create_task(self._answer(await read_call(reader)))
                self._answering.add(task)
                task.add_done_callback(self._answering.discard)

    async def _answer(self, call: Call) -> None:
        """Once the process is ending, only the call that ended it may fail. The other groups count as lost with it."""
        forks.ANSWERING.set((call.id, self._replies.fileno()))
        try:
            line = reply_line(call.id, result=await call.method(self._service, *json.loads(call.arguments)))
        except BaseException as error:
            hung = isinstance(error, Hung)
            declined = isinstance(error, RewardDeclined)
            if self._ending and not hung:
                return
            line = reply_line(call.id, error=describe(error), hung=hung, declined=declined)
        _send(self._replies, line)


def _send(replies: BinaryIO, line: bytes) -> None:
    with contextlib.suppress(OSError):  # the supervisor has died, and the environments must still be closed
        replies.write(line)
        replies.flush()


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Return standard input and output, and keep them from the user's code."""
    calls = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints must not be taken for a reply
    return calls, replies


def _ignore_stop_signals() -> None:
    """Use a handler, since a tool's child would inherit a mask or `SIG_IGN`, and then survive `terminate`."""

    def restore_in_fork() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is ignore_signal:
                signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, ignore_signal)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.register_at_fork(after_in_child=restore_in_fork)


def main() -> None:
    calls, replies = _take_pipes()
    _ignore_stop_signals()
    prefer_users_modules(USERS_FOLDERS)
    main_thread = MainThread()
    try:
        settings = read_settings(calls)
        with default_sigint():
            service = settings.load(main_thread)
    except BaseException as error:
        _send(replies, reply_line(0, error=describe(error)))
        sys.exit()
    _send(replies, reply_line(0, result=service.arguments, pid=os.getpid()))
    server = Server(service, main_thread, replies, settings.closing_s)
    threading.Thread(target=server.run, args=(calls,), daemon=True).start()
    main_thread.serve()


if __name__ == "__main__":
    main()
