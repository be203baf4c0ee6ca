"""Runs the `trimtab` command, and reads what it leaves."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
from typer.testing import CliRunner

from tests import warm
from trimtab.cli import app

COMMAND = str(Path(sys.executable).with_name("trimtab"))
ROOT = Path(__file__).parents[2]
NEED_NO_RAY = ("init", "export", "plan", "calibrate", "simulate", "compare", "report", "advise")


class Outcome:
    """A command's `status`, `stdout` and `stderr`, once it has ended."""

    @property
    def json(self):
        return json.loads(self.stdout)


class Called(Outcome):
    """A command that is called in the test's own process."""

    def __init__(self, *arguments, cwd=".", env=None):
        with contextlib.chdir(cwd):
            result = CliRunner().invoke(
                app, list(map(str, arguments)), env=env, prog_name="trimtab", catch_exceptions=False
            )
        self.status, self.stdout, self.stderr = result.exit_code, result.stdout, result.stderr


class Command(Outcome):
    """A command in a process of its own. It starts warm, unless it is `cold` or goes `through` a wrapper."""

    def __init__(self, *arguments, cwd=None, env=None, through=(), cold=False):
        self.mark = uuid.uuid4().hex
        if not cold and not through:
            through = warm.launcher()
            env = warm.environment() | (env or {})
        self.process = subprocess.Popen(
            [*through, COMMAND, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | {"TRIMTAB_TEST_MARK": self.mark, "SPT_NOENV": "1"} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def wait(self):
        try:
            self.stdout, self.stderr = self.process.communicate(timeout=550)
        finally:
            self.process.kill()
        self.status = self.process.returncode
        return self

    def processes(self):
        """All that the command started and that still run, found by the mark in their environment.

        A warm process shows as its launcher, which it never outlives.
        """
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("TRIMTAB_TEST_MARK") == self.mark]

    def kill_and_find_survivors(self):
        self.process.kill()
        self.process.wait()
        deadline = time.monotonic() + 30
        while (survivors := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        names = [" ".join(process.cmdline()) for process in survivors]
        for process in survivors:
            process.kill()
        return names


def trimtab(*arguments, **options):
    """Runs a command to its end, in this process if it needs no Ray."""
    if arguments and arguments[0] in NEED_NO_RAY and options.keys() <= {"cwd", "env"}:
        return Called(*arguments, **options)
    return Command(*arguments, **options).wait()


def settings(**values):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_for_steps(command, out, count):
    while not (out / "steps.jsonl").exists() or (out / "steps.jsonl").read_text().count("\n") < count:
        assert command.process.poll() is None, command.wait().stderr
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
