"""Finds out what hardware there is, on this machine or on the nodes of a Ray cluster."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from trimtab.config.gpus import GPUS
from trimtab.config.job import Cluster
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports

SURVEY_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Machine:
    on_cuda: bool
    devices: int
    """The number of GPUs or cores. On a cluster, only those that make up whole slots count."""
    device_bytes: float
    """A GPU's memory, or the machine's."""
    has_bfloat16: bool
    why_not_vllm: str | None
    name: str | None = None
    """The kind of device, if it has been seen."""


def this_machine(device: str) -> Machine:
    with heavy_imports():
        import torch

    gpus = torch.cuda.device_count()
    if device == "cuda" or (device == "auto" and gpus):
        if not gpus:
            return Machine(True, 0, 0, False, None)
        gpu = torch.cuda.get_device_properties(0)
        return Machine(True, gpus, gpu.total_memory, gpu.major >= 8, _why_not_vllm(True), gpu.name)
    capabilities = torch.cpu.get_capabilities()
    bfloat16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total
    return Machine(False, cores, memory, bfloat16, _why_not_vllm(False), "CPU")


def named_machine(cluster: Cluster) -> Machine:
    """Describe the GPUs that `cluster.gpu` names, for a dry run on a machine that doesn't have them."""
    assert cluster.gpu
    if not cluster.slots:
        raise InputError("cluster.gpu needs cluster.slots, to say how many there will be")
    return Machine(True, cluster.slots * cluster.gpus_per_slot, GPUS[cluster.gpu].memory_bytes, True, None)


def joined_machines(cluster: Cluster) -> Machine:
    """Survey one node that has a slot, since the head often has no GPU. The other nodes are assumed to be like it."""
    import ray

    on_cuda = cluster.device == "cuda" or (cluster.device == "auto" and "GPU" in ray.cluster_resources())
    slots = slots_in_cluster(on_cuda, cluster.gpus_per_slot)
    if not slots:
        kind = "GPUs and CPUs" if on_cuda else "CPUs"
        raise InputError(f"no Ray node at {cluster.address} has the {cluster.gpus_per_slot} {kind} of a slot")
    survey = ray.remote(num_cpus=1, num_gpus=1 if on_cuda else 0, max_calls=1)(this_machine)
    try:
        machine: Machine = ray.get(survey.remote("cuda" if on_cuda else "cpu"), timeout=SURVEY_TIMEOUT_S)
    except ray.exceptions.GetTimeoutError:
        raise InputError(f"the Ray cluster at {cluster.address} had no free slot for {SURVEY_TIMEOUT_S:g} s") from None
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise InputError(f"every node needs the same Trimtab installed, and one can't run it: {cause}") from None
    return replace(machine, devices=slots * cluster.gpus_per_slot)


def slots_in_cluster(on_cuda: bool, width: int) -> int:
    """Count the slots that the cluster's nodes have room for, free or not. A slot never spans nodes."""
    import ray

    return sum(slots_in(node["Resources"], on_cuda, width) for node in ray.nodes() if node["Alive"])


def slots_in(resources: Mapping[str, float], on_cuda: bool, width: int) -> int:
    kinds = ("CPU", "GPU") if on_cuda else ("CPU",)
    return int(min(resources.get(kind, 0) for kind in kinds)) // width


def _why_not_vllm(on_cuda: bool) -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return "vLLM is not installed; install Trimtab with its `vllm` extra"
    builds = importlib.metadata.packages_distributions().get("vllm", [])
    for_cpu = any("cpu" in f"{build} {importlib.metadata.version(build)}" for build in builds)
    if for_cpu == on_cuda:
        return f"the installed vLLM was not built for {'CUDA' if on_cuda else 'CPU'} slots"
    return None
