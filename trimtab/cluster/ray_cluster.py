"""The Ray cluster: the user's own, or a private one that neither listens nor connects outside loopback.

Ray's defaults do both: it finds its address by a route to a public DNS server, and its usage module asks the cloud
metadata addresses who it is, even with usage statistics off, unless `~/ray_bootstrap_config.yaml` exists.
"""

import contextlib
import logging
import math
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from trimtab.cluster import ray_internals
from trimtab.errors import InputError, RunError

LONGEST_SCRATCH_PARENT = 20
"""Ray puts Unix sockets deep inside its folder, and their paths may have at most 107 bytes."""
CONNECT_TIMEOUT_S = 10.0


@contextlib.contextmanager
def private_cluster(cpus: int, gpus: int, run_folder: Path | None = None) -> Iterator[None]:
    """Start Ray on loopback. When the context exits, every process that Ray started has ended.

    If this process dies first, they end too, and `run_folder` gets a summary that says so.
    """
    if "ray" in sys.modules:
        raise RunError("Ray was imported before its loopback settings were made")
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # selects loopback on Linux too
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_prestart_worker_first_driver="0",  # idle workers would only slow the start
        RAY_enable_worker_prestart="0",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= LONGEST_SCRATCH_PARENT else "/tmp"
    earlier = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="trimtab-", dir=parent, ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, "-P", "-m", "trimtab.cluster.reaper", scratch, str(run_folder or "")]
        with _children_deaf_to_stop_signals():
            reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
        try:
            with _children_deaf_to_stop_signals():
                _start(Path(scratch), cpus, gpus)
            yield
        finally:
            _stop(earlier)
            reaper.communicate()


@contextlib.contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """Connect to a cluster. Ray removes our workers and reservations when this process ends, however it ends."""
    _check_reachable(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    _log_rays_notices()
    try:
        with contextlib.chdir("/"):  # Ray puts the working folder on its workers' path
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # a version that differs, a missing token, no node on this machine
        raise InputError(f"can't join the Ray cluster at {address}: {str(error).strip().splitlines()[0]}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _children_deaf_to_stop_signals() -> Iterator[None]:
    """Processes started here inherit a mask that blocks SIGTERM and SIGHUP, as Ray itself arranges for SIGINT.

    Slurm, Kubernetes and a closing terminal signal every process at once, and the driver needs Ray for its checkpoint.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _check_reachable(address: str) -> None:
    """Fail quickly if nothing answers at the address. Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if address == "auto":
        return
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise InputError(
            f'a Ray address is "auto" or HOST:PORT, such as 10.0.0.1:6379, used from one of its nodes; got {address!r}'
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


def smallest_store_bytes() -> float:
    """The size of the smallest object store among the nodes that can have a slot."""
    import ray

    sizes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    return min((each.get("object_store_memory", math.inf) for each in sizes), default=math.inf)


def _log_rays_notices() -> None:
    ray_internals.send_notices_to_log()
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"  # such as that of stored weights which no sampler came to fetch


def _start(scratch: Path, cpus: int, gpus: int) -> None:
    home = str(Path.home())
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(scratch)
    try:
        ray_internals.require_loopback()
        _log_rays_notices()
        with contextlib.chdir(scratch):  # Ray puts the working folder on its workers' path
            ray_internals.init_in(
                scratch,
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                runtime_env={"env_vars": {"HOME": home}},
            )
    finally:
        os.environ["HOME"] = home


def _stop(earlier: set[psutil.Process]) -> None:
    import ray

    ours = list(set(psutil.Process().children(recursive=True)) - earlier)  # before they lose their parents
    ray_internals.skip_graceful_shutdown()
    ray.shutdown()
    for process in ours:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(ours, timeout=5)
