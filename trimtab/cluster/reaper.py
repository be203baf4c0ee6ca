"""Cleans up after a driver that dies: `python -m trimtab.cluster.reaper SCRATCH [RUN_FOLDER]`.

Most of Ray's processes go by themselves, but its agents linger for a minute, and a frozen worker would keep its GPU.
This process also writes the run's summary, because Ray ends a driver on the spot when the raylet has died.
"""

import contextlib
import select
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from trimtab.episodes.hosts import keeper

POLL_S = 1.0
CLOSING_S = 10.0
CAUSE = "the run ended abruptly, because its driver or Ray's raylet was killed or crashed; continue it with --resume"


def main(scratch: str, run_folder: str | None = None) -> None:
    """Standard input is a pipe from the driver, which closes when the driver dies."""
    driver = psutil.Process().parent()
    started: set[psutil.Process] = set()  # these know their start times, so a reused id is never mistaken for one
    while driver and not select.select([sys.stdin], [], [], POLL_S)[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            started = {process for process in started if process.is_running()} | set(driver.children(recursive=True))
    keepers, hosts = _keepers_and_hosts(started)
    _kill(started - keepers - hosts - {psutil.Process()})
    _kill(psutil.wait_procs(hosts, CLOSING_S)[1])
    _kill(psutil.wait_procs(keepers, CLOSING_S)[1])
    shutil.rmtree(scratch, ignore_errors=True)
    if run_folder:
        from trimtab.records.run_folder import close_abandoned

        close_abandoned(Path(run_folder), CAUSE)
        print(f"error: {CAUSE}", file=sys.stderr)


def _keepers_and_hosts(processes: set[psutil.Process]) -> tuple[set[psutil.Process], set[psutil.Process]]:
    """Hosts close their environments once their runner has gone. Their keepers then end what they have started."""
    keepers = set()
    descendants = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if keeper.__file__ in process.cmdline():
                keepers.add(process)
                descendants.update(process.children(recursive=True))
    return keepers, descendants - keepers


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
