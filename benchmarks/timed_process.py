"""The time and the peak memory of a Python process.

A child's peak memory starts from its parent's, so a benchmark that reports memory must keep its own imports light.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mib: float
    output: str

    def cells(self) -> list[str]:
        return [f"{self.wall_s:.1f} s ({self.cpu_s:.1f} s CPU)", f"{self.peak_mib:.0f} MiB"]


def timed_python(*arguments: object, status: int = 0, cwd: Path | None = None) -> Usage:
    """Run Python to its end. If it exits with another status, end the benchmark with its output."""
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, stdout=log, stderr=log)
        _, ending, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(ending)
        log.seek(0)
        output = log.read()
    if process.returncode != status:
        raise SystemExit(output)
    return Usage(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output)
