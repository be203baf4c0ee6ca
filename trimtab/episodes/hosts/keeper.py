"""Starts a host, and sees that no process that the user's code starts outlives it: `keeper.py LIFELINE CLOSING_S`.

Linux hands a "subreaper" every orphan among its descendants, so not even a daemon in a session of its own gets away.
A keeper runs none of the user's code, so nothing can keep it busy. There are two, one inside the other, and each
cleans up if the other is killed: Ray kills the direct children of an actor that it ends.

LIFELINE is a pipe from the supervisor. A byte in it ends the host at once. If it is only closed, the supervisor has
died, and the host gets CLOSING_S to close its environments.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time

import psutil

HOST_MODULE = "trimtab.episodes.hosts.server"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
"""A job scheduler sends these to every process, but it is the run that ends its hosts."""
PR_SET_CHILD_SUBREAPER = 36


def main(lifeline: int, closing_s: float) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    _adopt_orphans()
    child = os.fork()
    if child == 0:
        _adopt_orphans()
        host = subprocess.Popen([sys.executable, "-P", "-u", "-m", HOST_MODULE], start_new_session=True)
        child = host.pid
    for pipe in (0, 1):  # they must close when the host dies
        os.dup2(os.open(os.devnull, os.O_RDWR), pipe)
    threading.Thread(target=_end_with_supervisor, args=(child, lifeline, closing_s), daemon=True).start()
    while os.wait()[0] != child:
        pass
    while killed := _kill_descendants():  # one may have forked in the meantime
        psutil.wait_procs(killed, timeout=1)
    os._exit(0)


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def _end_with_supervisor(child: int, lifeline: int, closing_s: float) -> None:
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    ((_, events),) = poll.poll()
    if not events & select.POLLIN:
        time.sleep(closing_s)
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)


def _kill_descendants() -> list[psutil.Process]:
    killed = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
            killed.append(process)
    return killed


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
