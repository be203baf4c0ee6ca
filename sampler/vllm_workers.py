"""The code that runs inside vLLM's workers, and the way that weights reach its tensor-parallel worker processes.

This module is pickled by value, as a user's own `sampler.py` may hide it there. It must import nothing of ours.
"""

import re
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Client, Listener
from typing import Any

import torch
import torch.multiprocessing  # makes a tensor travel as a handle to its memory
from torch import Tensor

Sum = tuple[int, int]
"""The sum of some matrices' bits, and the number of their elements."""


def load_across_processes(llm: Any, weights: Iterable[tuple[str, Tensor]], workers: int) -> None:
    """Send one weight at a time, through shared memory or CUDA IPC. Each worker keeps its own slice."""
    with ExitStack() as stack:
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/weights"
        listener = stack.enter_context(Listener(address, "AF_UNIX", backlog=workers))
        loading = stack.enter_context(ThreadPoolExecutor(1)).submit(llm.collective_rpc, _load_from, args=(address,))
        loading.add_done_callback(partial(_end_waiting, address))
        connections: list[Any] = []
        while len(connections) < workers:
            connections.append(stack.enter_context(listener.accept()))
            if loading.done():
                loading.result()
        for item in weights:
            for connection in connections:
                connection.send(item)
            for connection in connections:
                connection.recv()  # only now may the weight's memory be used again
        for connection in connections:
            connection.send(None)
        loading.result()
    if torch.cuda.is_initialized():  # vLLM's sleep frees only its workers' memory, not this process's
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def repack_head(model: Any) -> None:
    """Rebuild the packed copy of the output head that the CPU backend multiplies by. A reload leaves that copy stale
    when the head is tied to the embedding, and the engine would go on sampling through the old head."""
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for layer in model.modules():
        if isinstance(layer, ParallelLMHead):
            layer.quant_method.process_weights_after_loading(layer)


def repack_experts(model: Any) -> None:
    """Pack a mixture's experts as the CPU backend's kernel reads them. vLLM does that only when it first loads them."""
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)


def whole_weights(model: Any) -> list[tuple[str, Tensor]]:
    """Return the zero-padded embeddings and the vectors. vLLM may fuse, transpose or repack the other matrices."""
    weights = model.named_parameters()
    return [(name, weight) for name, weight in weights if weight.numel() and (weight.dim() == 1 or "embed" in name)]


def replicated_weights(model: Any) -> list[tuple[str, Tensor]]:
    """Return the norms, which every tensor-parallel worker holds whole."""
    return [(name, weight.detach().cpu()) for name, weight in whole_weights(model) if "norm" in name or ".ln_" in name]


def add_to_sums(sums: dict[str, Sum], name: str, weight: Tensor) -> None:
    """Add a matrix to the sum of its layer, or of the head. Fusing matrices, or slicing them, keeps the total."""
    layer = re.search(r"layers\.\d+|lm_head", name)
    if layer and weight.dim() > 1 and weight.numel() and weight.shape[-1] * weight.element_size() % 8 == 0:
        bits, elements = sums.get(layer[0], (0, 0))
        sums[layer[0]] = bits + int(weight.detach().reshape(-1).view(torch.int64).sum()), elements + weight.numel()


def held_sums(model: Any) -> dict[str, Sum]:
    sums: dict[str, Sum] = {}
    for name, weight in model.named_parameters():
        add_to_sums(sums, name, weight)
    return sums


def _end_waiting(address: str, loading: Future[Any]) -> None:
    """Wake the listener if the workers fail before they connect."""
    if loading.exception():
        Client(address, "AF_UNIX").close()


def _load_from(worker: Any, address: str) -> None:
    def received(connection: Any) -> Iterator[tuple[str, Tensor]]:
        while item := connection.recv():
            name = item[0]
            own = item[1].to(worker.device, copy=True)
            if own.is_cuda:
                torch.cuda.synchronize(item[1].device)
                torch.cuda.synchronize(own.device)
            del item
            connection.send(None)
            yield name, own

    with Client(address, "AF_UNIX") as connection:
        worker.reload_weights(weights_iterator=received(connection))


def reseed(_worker: Any, seed: int) -> None:
    """Requests have no seeds of their own. vLLM draws from torch's generator on CPU, and from NumPy's on a GPU."""
    from vllm.utils.torch_utils import set_random_seed

    set_random_seed(seed)
