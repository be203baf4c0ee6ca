"""Ends whatever a driver started, if the driver is killed: `python -m trimtab.cluster.reaper SCRATCH`.

Most of Ray's processes go by themselves, but its agents linger for a minute, and a frozen worker would keep its GPU.
"""

import contextlib
import select
import shutil
import sys

import psutil

LOOK_INTERVAL_S = 1.0


def main(scratch: str) -> None:
    """Standard input is a pipe from the driver, which closes when the driver dies."""
    driver = psutil.Process().parent()
    started: set[psutil.Process] = set()  # these know their start times, so a reused id is never mistaken for one
    while driver and not select.select([sys.stdin], [], [], LOOK_INTERVAL_S)[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            started = {process for process in started if process.is_running()} | set(driver.children(recursive=True))
    for process in started - {psutil.Process()}:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
