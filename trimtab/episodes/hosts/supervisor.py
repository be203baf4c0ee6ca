"""Starts the hosts that run the user's code, shares groups out among them, and replaces those that fail.

When a host crashes or freezes, its groups are played afresh, and are spread over more hosts from then on. Once a group
has a host to itself, a crash fails that group alone. A dead host can't close its environments.
"""

import asyncio
import contextlib
import json
import math
import os
import sys
from collections.abc import Awaitable, Callable
from itertools import count
from typing import IO, Any, TypeVar, TypeVarTuple

import psutil

from trimtab.config.user_code.errors import EpisodesLost, RewardDeclined, RewardError
from trimtab.episodes.hosts import keeper
from trimtab.episodes.hosts.protocol import Call, Service, Settings, packed

START_TIMEOUT_S = 300.0
PING_S = 1.0
GRACE_S = 5.0
SPREAD = 8
"""After a process dies, each takes this many times fewer groups, until a crash costs only the group that caused it."""
FREE_LOSSES = 3
"""A group that is lost in this way starts again, so many times before it counts as failed."""
SPARE_BYTES = 2**30

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class HostProcess:
    def __init__(self, settings: Settings, log: IO[bytes] | None) -> None:
        self.groups: set[int] = set()
        self.retired = False
        """Whether it takes no new group, because it has died or one of its threads is stuck."""
        self.lost_groups = 0
        """How many groups it had when it died."""
        self._settings = settings
        self._log = log
        self._ids = count(1)
        self._process: asyncio.subprocess.Process | None = None
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {0: asyncio.get_running_loop().create_future()}
        self._greeting = self._waiting[0]
        self._death = ""
        self._dismissed = asyncio.Event()
        self._life = asyncio.create_task(self._live())

    async def started(self) -> list[str]:
        """Wait until the user's code is loaded, and return the names of the arguments that the rewards take."""
        return list(self._result(await asyncio.shield(self._greeting), self._settings.failure))

    async def call(
        self,
        method: Callable[[Any, *Arguments], Awaitable[Result]],
        *arguments: *Arguments,
        failure: type[RewardError] | None = None,
    ) -> Result:
        """Call a method of the object that the host serves. If it raises, raise `failure`, or that of the settings."""
        await self.started()
        if self._death:
            raise self._loss()
        call = Call(next(self._ids), method, json.dumps(arguments, default=str))
        self._waiting[call.id] = reply = asyncio.get_running_loop().create_future()
        assert self._process and self._process.stdin
        self._process.stdin.write(packed(call))
        return self._result(await reply, failure or self._settings.failure)

    async def stop(self) -> None:
        """Let it close its environments, and end it with every process that it has started."""
        self.retired = True
        if self._settings.closing_s and self._process and self._process.stdin and self._greeting.done():
            self._process.stdin.close()
            await asyncio.wait([self._life], timeout=self._settings.closing_s + GRACE_S)
        self._dismissed.set()
        await asyncio.wait([self._life])

    def resident_bytes(self) -> int:
        pid = self._greeting.result().get("pid") if self._greeting.done() else None
        with contextlib.suppress(psutil.Error):
            return psutil.Process(pid).memory_info().rss if pid else 0
        return 0

    async def _live(self) -> None:
        cause = "its process died"
        lifeline = None
        try:
            self._process, lifeline = await self._start()
            await self._serve(self._process)
        except TimeoutError:
            cause = "its process stopped answering"
        except OSError as error:
            cause = f"its process can't be started: {error}"
        except (ValueError, RewardError):
            pass
        finally:
            self._death = cause
            self.retired = True
            self.lost_groups = len(self.groups)
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_result({})
            if self._process and lifeline is not None:
                with contextlib.suppress(BrokenPipeError):  # the keepers have ended already
                    os.write(lifeline, b"x")
                os.close(lifeline)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._process.communicate(b""), GRACE_S)

    async def _start(self) -> tuple[asyncio.subprocess.Process, int]:
        """Return the keeper's process, whose standard input and output are the host's, and its lifeline."""
        theirs, lifeline = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", keeper.__file__, str(theirs), str(self._settings.closing_s)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=self._log or asyncio.subprocess.DEVNULL,
                pass_fds=[theirs],
                limit=2**30,
                start_new_session=True,  # Ctrl-C doesn't reach it
            )
        except BaseException:
            os.close(lifeline)
            raise
        finally:
            os.close(theirs)
        assert process.stdin
        process.stdin.write(packed(self._settings))
        return process, lifeline

    async def _serve(self, process: asyncio.subprocess.Process) -> None:
        """Pass on replies until the host is dismissed, or raise the error by which it failed."""
        tasks = [
            asyncio.create_task(each) for each in (self._read(process), self._watch(process), self._dismissed.wait())
        ]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        ended.pop().result()

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        async for line in process.stdout:
            reply = json.loads(line)
            waiting = self._waiting.pop(reply["id"], None)  # a reward that forks can answer a call twice
            if waiting and not waiting.done():
                waiting.set_result(reply)

    async def _watch(self, process: asyncio.subprocess.Process) -> None:
        """A call that keeps the GIL, or that blocks the event loop, can't be timed out from inside."""
        assert process.stdin
        async with asyncio.timeout(START_TIMEOUT_S):
            await self.started()
        while process.returncode is None:
            if not process.stdin.is_closing():
                async with asyncio.timeout(self._settings.patience_s + GRACE_S):
                    await self.call(Service.ping)
            await asyncio.sleep(PING_S)

    def _result(self, reply: dict[str, Any], failure: type[RewardError]) -> Any:
        if not reply:
            raise self._loss()
        if "error" in reply:
            if reply.get("hung"):
                self.retired = True
            raise (RewardDeclined if reply.get("declined") else failure)(reply["error"])
        return reply["result"]

    def _loss(self) -> RewardError:
        return (EpisodesLost if self.lost_groups > 1 else self._settings.failure)(self._death)


class HostPool:
    def __init__(self, settings: Settings, size: int, log: IO[bytes] | None) -> None:
        self._settings = settings
        self._size = size
        self._log = log
        self._hosts: list[HostProcess] = []
        self._stopping: set[asyncio.Task[None]] = set()
        self._most_groups = math.inf
        self._largest = 0

    async def start(self) -> list[str]:
        self._hosts = [HostProcess(self._settings, self._log) for _ in range(self._size)]
        return (await asyncio.gather(*(host.started() for host in self._hosts)))[0]

    def emptiest(self) -> HostProcess:
        """Return the process for a new group, which may still be starting."""
        self._tidy()
        usable = [host for host in self._hosts if not host.retired]
        best = min(usable, key=lambda host: len(host.groups), default=None)
        if best and len(usable) >= self._size and (len(best.groups) < self._most_groups or not self._has_memory()):
            return best
        self._hosts.append(HostProcess(self._settings, self._log))
        return self._hosts[-1]

    def release(self, host: HostProcess, group: int) -> None:
        host.groups.discard(group)
        self._tidy()

    async def stop(self) -> None:
        await asyncio.gather(*self._stopping, *(host.stop() for host in self._hosts))

    def _tidy(self) -> None:
        for host in [host for host in self._hosts if host.retired]:
            if host.lost_groups > 1:
                self._most_groups = min(self._most_groups, max(1, host.lost_groups // SPREAD))
            if not host.groups:
                self._hosts.remove(host)
                task = asyncio.create_task(host.stop())
                self._stopping.add(task)
                task.add_done_callback(self._stopping.discard)

    def _has_memory(self) -> bool:
        """Whether one more process fits, if each that is still starting grows as large as the largest so far."""
        sizes = [host.resident_bytes() for host in self._hosts]
        self._largest = max(self._largest, *sizes)
        return bool(psutil.virtual_memory().available > SPARE_BYTES + (len(sizes) + 1) * self._largest - sum(sizes))
