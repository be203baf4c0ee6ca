"""Starts Python programs warm, as forks of one server that has imported torch and transformers already.

Those imports are most of the time that a small run takes, and the driver and every slot would each repeat them. The
server imports nothing of Trimtab or Ray, so a warm run still has a private cluster of its own, and shares no state.

A small launcher stands in for the program: `python warm.py SOCKET SCRIPT ARGUMENT...`. It passes on its files, its
environment and its signals, and exits as the program does. The program is not the launcher's child, so a test of the
process tree, or of a variable that a library reads on import, must start its command cold.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = [
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "peft",
    "pydantic.main",
    "pyarrow.parquet",
]
SOCKET_VARIABLE = "TRIMTAB_TEST_WARM_SOCKET"
LARGEST_REQUEST = 2**20


def launcher():
    """Returns the words that take the place of `python` in a command line."""
    return _launcher_for(_server())


def environment():
    """Returns the variables under which Ray starts its workers warm too."""
    return {SOCKET_VARIABLE: _server(), "RAY_RUNTIME_ENV_HOOK": f"{__name__}.with_warm_workers"}


def with_warm_workers(runtime_env):
    return (runtime_env or {}) | {"py_executable": shlex.join(_launcher_for(os.environ[SOCKET_VARIABLE]))}


def processes():
    """Returns a `multiprocessing` context whose processes start warm."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    return context


def _launcher_for(path):
    return [sys.executable, "-I", "-S", __file__, path]


@functools.cache
def _server():
    """Starts the server, which ends with this process, and returns the path of its socket."""
    folder = tempfile.TemporaryDirectory(prefix="warm-")
    atexit.register(folder.cleanup)
    path = f"{folder.name}/socket"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve", str(listener.fileno())],
            env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},  # as the command sets it without a terminal
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate)
    return path


def _serve(listener):
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return _answer(connection)
        connection.close()
    os._exit(0)


def _answer(connection):
    """Runs one program, and kills it if its launcher dies."""
    request, files, *_ = socket.recv_fds(connection, LARGEST_REQUEST, 3)
    if (program := os.fork()) == 0:
        connection.close()
        return _run(files, **json.loads(request))
    ended = os.pidfd_open(program)
    while ended not in select.select([connection, ended], [], [])[0]:
        message = connection.recv(8)
        os.kill(program, int(message or signal.SIGKILL))
    with contextlib.suppress(OSError):
        connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    os._exit(0)


def _run(files, arguments, folder, variables, blocked_signals):
    for number, file in enumerate(files):
        os.dup2(file, number)
        os.close(file)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked_signals)
    sys.argv = arguments
    status = 1

    @atexit.register
    def exit_without_teardown():
        """This runs after the program's own handlers. Freeing the libraries' objects would take half a second."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    try:
        runpy.run_path(arguments[0], run_name="__main__")
        status = 0
    except SystemExit as ending:
        status = 1 if isinstance(ending.code, str) else ending.code or 0
        raise


def _launch(path, arguments):
    request = {
        "arguments": arguments,
        "folder": str(Path.cwd()),
        "variables": dict(os.environ),
        "blocked_signals": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(path)
        socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
        for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(each, lambda number, _: connection.send(b"%d" % number))
        status = int(connection.recv(8))
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        _serve(socket.socket(fileno=int(sys.argv[2])))
    else:
        _launch(sys.argv[1], sys.argv[2:])
