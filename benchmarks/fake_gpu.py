"""One rank's GPU, made of fake tensors. Code takes its CUDA branches, and its memory and operations are counted.

Nothing is computed: every number that is read back is 1, and the other ranks don't exist. What a kernel allocates for
its own use, the allocator's fragmentation, the CUDA context and NCCL's buffers aren't seen.

torch's backward pass asks CUDA's driver for streams even with fake tensors. So the device is a backend of its own,
whose tensors answer `is_cuda`. It stays registered for good, so use this in a process that does nothing else.
"""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from trainer import fused, logprobs, step, varlen

DEVICE = "gpu"
MOVE_NOTHING = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh")
ONLY_WRITE = ("copy_", "fill_", "zero_", "_foreach_copy_")
MULTIPLY = ("mm", "addmm", "_varlen_attn", "_varlen_attn_backward")
GATHER = ("index_select", "embedding", "index")


class Meter(TorchDispatchMode):
    """Counts the GPU's bytes in use, the `flops` of its matrix products, and the `bytes` that its kernels move."""

    def __init__(self) -> None:
        super().__init__()
        self.held = 0
        self.peak = 0
        self.counts: Counter[str] = Counter()
        self.is_paused = False
        self._sizes: dict[int, int] = {}

    def reset(self) -> None:
        self.peak = self.held
        self.counts.clear()

    def resized(self, storage: torch.UntypedStorage) -> None:
        if id(storage) in self._sizes:
            self._hold(id(storage), storage.nbytes())

    def count(self, read: list[Tensor], written: list[Tensor], multiplies: bool = False) -> None:
        if on_gpu := [each for each in (*read, *written) if each.is_cuda]:
            moved = sum(map(_distinct_bytes, on_gpu))
            self.counts.update(bytes=moved, matrix_bytes=multiplies * moved, kernels=1)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        if operation is torch.ops.prim.device.default:
            return args[0].fake_device
        name = operation.overloadpacket.__name__
        if name == "_local_scalar_dense":
            return 1.0 if args[0].is_floating_point() else 1
        if name == "set_":  # the fake mode's cache would keep the storage for ever
            with mock.patch.object(args[0].fake_mode, "cache_enabled", False):
                return operation(*args)
        result = operation(*args, **kwargs or {})
        if self.is_paused:
            return result
        inputs, outputs = _tensors([args, kwargs]), _tensors(result)
        for storage in (each.untyped_storage() for each in outputs if each.is_cuda):
            if id(storage) not in self._sizes:
                weakref.finalize(storage, self._free, id(storage))
                self._hold(id(storage), storage.nbytes())
        if not (operation.is_view or name in MOVE_NOTHING or operation.namespace == "c10d"):
            if name in ONLY_WRITE:
                inputs, outputs = _tensors(args[1:]), _tensors(args[0])
            self.count(outputs if name in GATHER else inputs, outputs, name in MULTIPLY)
        if name in ("mm", "addmm"):
            self.counts["flops"] += 2 * args[-2].numel() * args[-1].shape[1]
        return result

    def _hold(self, key: int, nbytes: int) -> None:
        self.held += nbytes - self._sizes.get(key, 0)
        self._sizes[key] = nbytes
        self.peak = max(self.peak, self.held)

    def _free(self, key: int) -> None:
        self.held -= self._sizes.pop(key)


class Stream:
    """Stands for a stream and for an event. With nothing to compute, there is nothing to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, _: str) -> Any:
        return Stream


@contextlib.contextmanager
def fake_gpu() -> Iterator[Meter]:
    meter = Meter()
    join = dist.init_process_group
    resize = torch.UntypedStorage.resize_

    def resize_and_count(storage: torch.UntypedStorage, nbytes: int) -> None:
        resize(storage, nbytes)
        meter.resized(storage)

    def as_one_kernel(kernel: fused.Kernel, *tensors: Tensor) -> Any:
        inputs = [each.contiguous() for each in tensors]
        meter.is_paused = True
        shapes = _tensors(kernel.function(*inputs))
        meter.is_paused = False
        outputs = list(map(torch.empty_like, shapes))
        meter.count(inputs, outputs)
        return tuple(outputs) if outputs[1:] else outputs[0]

    def real_mesh(*arguments: Any) -> DeviceMesh:
        with _disable_current_modes():
            return DeviceMesh(*arguments)

    class RmsNorm(torch.autograd.Function):
        """torch's fused kernel exists only for CUDA. It keeps its input, and its backward pass takes two kernels."""

        @staticmethod
        def forward(ctx: Any, states: Tensor, _: Any, weight: Tensor, __: float) -> Tensor:
            ctx.save_for_backward(states, weight, states.new_empty(states.shape[:-1], dtype=torch.float32))
            meter.count([states], [states])
            return torch.empty_like(states)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            states, weight, _ = ctx.saved_tensors
            meter.count([upstream.contiguous(), states], [states])
            meter.count([upstream, states], [])
            return torch.empty_like(states), None, torch.empty_like(weight), None

    def flash_attention(query: Tensor, key: Tensor, value: Tensor, _: float) -> Tensor:
        """A block's call moves the same bytes as one with variable lengths. This device has no kernel for it."""
        flat = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
        mixed = varlen.Sequences([len(flat[0])], [len(flat[1])], query.device).attend(*flat, 1.0)
        return mixed.unflatten(0, (len(query), -1)).transpose(1, 2)

    _register_device()
    is_cuda = property(lambda self: self.fake_device.type == DEVICE)
    patches = [
        mock.patch.multiple(torch.cuda, current_device=lambda: 0, get_device_capability=lambda _: (9, 0)),
        mock.patch.object(torch, "Event", Stream),
        mock.patch("torch.distributed.fsdp._fully_shard._fsdp_init._move_states_to_device", Stream),
        mock.patch("trainer.tree_attention.attend", flash_attention),
        mock.patch.object(fused, "rms_norm", RmsNorm.apply),
        *(mock.patch.dict(sizes, {DEVICE: sizes["cuda"]}) for sizes in (logprobs.CHUNK_LOGITS, step.SUMMED_AT_ONCE)),
        mock.patch.multiple(
            dist,
            init_process_group=lambda _, rank, world_size, **__: join(
                "fake", None, None, world_size, rank, FakeStore()
            ),
            FileStore=Stream,
            all_gather_object=Stream,
        ),
        mock.patch.multiple("trainer.rank", roll_call=Stream, DeviceMesh=real_mesh),
        mock.patch("trainer.pinned._host_bytes", lambda count: torch.empty(count, dtype=torch.uint8)),
        mock.patch.object(varlen, "is_right", lambda *_: True),
        mock.patch.object(fused.Kernel, "__call__", as_one_kernel),
        mock.patch.object(torch.UntypedStorage, "resize_", resize_and_count),
        mock.patch.multiple(FakeTensor, create=True, numpy=lambda self: np.ones(self.shape), is_cuda=is_cuda),
        # torch's own would copy the fake mode too, and corrupt the heap.
        mock.patch.object(FakeTensor, "__deepcopy__", lambda self, _: self.clone()),
    ]
    with contextlib.ExitStack() as stack:
        for context in (*patches, FakeTensorMode(allow_non_fake_inputs=True), meter):
            stack.enter_context(context)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield meter


@cache
def _register_device() -> None:
    backend = ModuleType(DEVICE)
    vars(backend).update(dict.fromkeys(("Stream", "Event", "current_stream", "set_device", "synchronize"), Stream))
    vars(backend).update(dict.fromkeys(("is_available", "is_initialized", "device_count"), lambda: 1))
    vars(backend).update(current_device=lambda: 0, stream=contextlib.nullcontext, get_amp_supported_dtype=list)
    vars(backend).update(_is_in_bad_fork=lambda: False, manual_seed_all=Stream)
    _setup_privateuseone_for_python_backend(DEVICE, backend)


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _distinct_bytes(tensor: Tensor) -> int:
    """A tensor that is broadcast is read from the cache."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return math.prod(sizes) * tensor.element_size()
