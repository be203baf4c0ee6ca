"""The private names of Ray that Trimtab uses. They were checked against Ray 2.61.

Ray reads its settings when it is imported, so this module imports it only inside its functions. A private cluster
doesn't start without the names that keep it on loopback. The others only save time or noise, and may be missing.
"""

import contextlib
import logging
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from trimtab.errors import RunError

KNOWN_TO_WORK = "ray==2.61.*"
CLUSTER_SWITCH = "ray._private.ray_constants", "ENABLE_RAY_CLUSTER"
"""RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 turns it off. Ray then uses loopback, and looks for no other address."""
BOOTSTRAP_READER = "ray._common.usage.usage_lib", "get_cluster_config_to_report"
"""It asks the cloud metadata addresses who it is, unless it finds `~/ray_bootstrap_config.yaml`."""
NODE = "ray._private.node", "Node"
WORKER_MODULE = "ray._private.worker"
UNUSED_SERVICES = ("start_monitor", "start_api_server", "start_log_monitor")
"""The autoscaler, the API server and the log forwarder. Each takes a second to start, and `ray.init` has no switch for
them. Should Ray rename one, it would merely start again."""


def require_loopback() -> None:
    """Raise RunError unless this Ray has taken the setting for loopback, and its usage module can be kept quiet.

    That module runs in the API server. Not starting that server is enough, and so is the bootstrap file.
    """
    switch = _find(*CLUSTER_SWITCH)
    if switch is None:
        raise _unsupported(f"has no {'.'.join(CLUSTER_SWITCH)}", "keep Ray on loopback")
    if switch:
        raise _unsupported("ignores RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0", "keep Ray on loopback")
    if not (hasattr(_find(*NODE), "start_api_server") or _find(*BOOTSTRAP_READER)):
        missing = f"{'.'.join(NODE)}.start_api_server or {'.'.join(BOOTSTRAP_READER)}"
        raise _unsupported(f"has no {missing}", "keep Ray's usage reporting off")


def init_in(folder: Path, **options: Any) -> None:
    """Call `ray.init` with these options. Ray keeps its files in `folder`, and starts none of the unused services."""
    import ray

    try:
        with _without_unused_services():
            ray.init(_temp_dir=str(folder), **options)
    except (RuntimeError, TypeError) as error:
        if "keyword argument" in str(error) and "_temp_dir" in str(error):
            raise _unsupported("has no _temp_dir in ray.init", "keep Ray's files in a private folder") from error
        raise


def send_notices_to_log() -> None:
    """Send to the log the paragraph that Ray prints for each worker that dies, whatever `log_to_driver` says."""

    def log(data: dict[str, list[str]], *_: object, **__: object) -> None:
        logging.getLogger("raylet").warning("\n".join(data["lines"]))

    if _find(WORKER_MODULE, "print_to_stdstream"):
        vars(import_module(WORKER_MODULE))["print_to_stdstream"] = log


def skip_graceful_shutdown() -> None:
    """Have `ray.shutdown` kill its processes at once. It would first send each one SIGTERM, and wait in vain."""
    node = _find(WORKER_MODULE, "_global_node")
    if kill := getattr(node, "kill_all_processes", None):
        node.kill_all_processes = lambda **options: kill(**options | {"allow_graceful": False})


@contextlib.contextmanager
def _without_unused_services() -> Iterator[None]:
    node_class = _find(*NODE)
    starters = {name: getattr(node_class, name) for name in UNUSED_SERVICES if hasattr(node_class, name)}
    for name in starters:
        setattr(node_class, name, lambda *_, **__: None)
    try:
        yield
    finally:
        for name, starter in starters.items():
            setattr(node_class, name, starter)


def _find(module: str, name: str) -> Any:
    """Return None if the module or the name is missing."""
    try:
        return getattr(import_module(module), name, None)
    except ModuleNotFoundError:
        return None


def _unsupported(problem: str, purpose: str) -> RunError:
    import ray

    return RunError(f"Ray {ray.__version__} {problem}, so Trimtab can't {purpose}; install {KNOWN_TO_WORK}")
