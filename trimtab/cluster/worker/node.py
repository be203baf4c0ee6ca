"""Readies a worker's process on whichever node it landed, and checks that the node can take part."""

import os
from pathlib import Path

import psutil
import ray

from trimtab import __version__
from trimtab.cluster.worker.messages import NodeInfo, Setup
from trimtab.data.model_files import local_weights
from trimtab.errors import InputError

NCCL_SETTINGS = {"TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "250"}
"""After any failed collective, such as a broadcast to a lost sampler, torch would wait a minute for a debug dump and
later end the process. It reads these when the process's first group is made."""
FORWARDED = ("NCCL_", "TORCH_NCCL_", "HF_TOKEN", "HF_HOME", "HF_HUB_", "HF_ENDPOINT")
"""The beginnings of the names of variables that a joined cluster's workers get from the driver."""


def as_on_this_node(setup: Setup) -> Setup:
    """Add what the driver's node has. It goes with a call, because Ray would log and show a runtime environment."""
    paths = Path(setup.weights).iterdir() if setup.weights else ()
    files = tuple(path.name for path in paths if path.suffix in (".json", ".safetensors"))
    environment = tuple(item for item in os.environ.items() if item[0].startswith(FORWARDED))
    return setup._replace(files=files, environment=environment)


def prepare_process(setup: Setup, name: str, gpus: str | None) -> NodeInfo:
    """Set up logging and devices. `gpus` names the GPUs of a process to which Ray assigned none."""
    address = ray.util.get_node_ip_address()
    if setup.version != __version__:
        raise InputError(f"node {address} has Trimtab {__version__}, and the driver has {setup.version}")
    _log_to_run_folder(setup, name, address)
    for variable, value in setup.environment:
        os.environ.setdefault(variable, value)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # passes differ in size, which fragments a trainer's memory
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    for variable, value in NCCL_SETTINGS.items():
        os.environ.setdefault(variable, value)
    # Give gloo the interface that has the node's Ray address. It would go by the hostname, which often means loopback.
    for interface, own in psutil.net_if_addrs().items():
        if any(each.address == address for each in own):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    node_id = ray.get_runtime_context().get_node_id()
    return NodeInfo(_weights(setup, address), os.environ.get("CUDA_VISIBLE_DEVICES"), node_id)


def _log_to_run_folder(setup: Setup, name: str, address: str) -> None:
    try:
        setup.shared_file.open().close()
        log = os.open(setup.logs / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    except OSError as error:
        raise InputError(
            f"node {address} can't use the run folder {setup.logs.parent} ({error.strerror}); "
            "it must be on storage that every node shares, under the same path"
        ) from None
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.write(log, f"This is process {os.getpid()} on node {address}.\n".encode())
    os.close(log)


def _weights(setup: Setup, address: str) -> str:
    if Path(setup.weights).is_dir() and all(Path(setup.weights, name).is_file() for name in setup.files):
        return setup.weights
    if Path(setup.model).is_absolute():
        raise InputError(f"node {address} has no folder {setup.model} with the driver's files; every node needs one")
    return local_weights(setup.model, Path(setup.weights).name)
