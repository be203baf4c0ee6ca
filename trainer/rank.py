"""One rank of the trainer. Between steps it can leave its process group and join one of another size."""

import contextlib
import gc
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from trainer import checkpoint, distance_pass, internals
from trainer.batch import Batch, OutOfMemory, StepResult
from trainer.buckets import BUCKET_ELEMENTS, Layout, fingerprint, layouts_of, pack, part_sizes, size_of, unpack
from trainer.config import TrainerConfig
from trainer.distance import Start, first_responses
from trainer.ess import pooled, sequence_ess
from trainer.fused import compile_small_layers, fuse
from trainer.gain import measured_gain
from trainer.loss import MASKED
from trainer.moments import moment_factors
from trainer.noise import NoiseEstimate
from trainer.offload import Offload
from trainer.pretrained import persistent_buffers, pretrained
from trainer.reference import Reference
from trainer.roll_call import roll_call
from trainer.shards import MOMENTS, Shard, fill_from, local, reshard, shard, skeleton_of
from trainer.shares import Share, shares_of
from trainer.step import Drift, GradientPass
from trainer.team import ALONE, Team
from trainer.tree_attention import takes_trees, use_trees_if_possible


class TrainerRank:
    """All ranks call `join`, `hand_on`, `step`, `mark_start`, `kl_from`, `gather`, `gather_speed`, `full_weights`
    and `load_checkpoint` together."""

    def __init__(self, config: TrainerConfig) -> None:
        self.config = config
        self._device = torch.device(config.device)
        internals.check_for_rank(on_cuda=self._device.type == "cuda")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for every new shape
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.skeleton = skeleton_of(pretrained(config))
        use_trees_if_possible(self.skeleton)
        self.layouts = layouts_of(item for item in self.skeleton.named_parameters() if item[1].requires_grad)
        """The buckets of the trained weights. Frozen weights are never sent or saved."""
        self.shapes = {name: shape for layout in self.layouts for name, shape in layout}
        self.before_change: Callable[[], None] = lambda: None
        """Called before the weights or Adam's state change or move, for the sake of threads that still read them."""
        self.buffers = persistent_buffers(self.skeleton)
        self.takes_trees = takes_trees(self.skeleton)
        self._team = ALONE
        self._model: Any = None
        self._optimizer: Any = None
        self._reference: Reference | None = None
        self._weights: dict[str, Any] = {}
        self._rows: dict[str, Tensor] = {}
        self._carried: Shard = {}
        self._ranks = 0  # kept here, as torch forgets a group that is aborted
        self._offload = Offload(self._device)
        self._aborted = threading.Event()

    def join(self, rendezvous_file: str, rank: int, ranks: int, earlier_ranks: int = 0) -> None:
        """Form a process group. Start from what the `earlier_ranks` handed on, or else from the pretrained weights."""
        on_cuda = self._device.type != "cpu"
        if on_cuda:  # otherwise NCCL's watchdog would end this process when `abort` frees it from a dead peer
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        timeout = timedelta(seconds=self.config.timeout_s)
        store = dist.FileStore(rendezvous_file, ranks)  # a TCP store would listen on every interface
        roll_call(store, rank, ranks, give_up=self._aborted.is_set)
        dist.init_process_group(
            "nccl" if on_cuda else "gloo",
            store=store,
            rank=rank,
            world_size=ranks,
            timeout=timeout,
            device_id=torch.device("cuda", torch.cuda.current_device()) if on_cuda else None,
        )
        carried, self._carried = self._carried, {}
        self._ranks = ranks
        if 0 < earlier_ranks < ranks:
            carried = reshard(carried, self.shapes, earlier_ranks, ranks, self._device)
        mesh = DeviceMesh(self._device.type, list(range(ranks)))
        self._model = shard(self.skeleton, mesh, self._device, self.dtype, self.config.activation_checkpointing)
        self._team = Team.form(self.config.step.context_parallel, timeout)
        fuses = on_cuda if self.config.compile is None else self.config.compile
        if fuses and not fuse(self._model) and self.config.compile:
            compile_small_layers(self._model)
        self._weights = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        # Adam is elementwise, so it can work on plain views of the local rows and skip DTensor's dispatch.
        self._rows = {name: local(weight) for name, weight in self._weights.items()}
        step = self.config.step
        self._optimizer = torch.optim.AdamW(
            self._rows.values(),
            betas=step.adam_betas,
            eps=step.adam_epsilon,
            weight_decay=self.config.weight_decay,
            fused=True,
        )
        self._restore(carried if earlier_ranks else None, rank, ranks)
        self._reference = Reference(self.config, self._model, self.skeleton, mesh, fuses) if step.loss.kl_coef else None

    def hand_on(self, ranks: int) -> None:
        """Leave the group, and keep the state for a group of this many ranks, whose first ranks are this one's."""
        self.before_change()
        carried = self.export()
        self._drop_model()
        gc.collect()  # FSDP's state refers to itself, and would keep the old rows
        if ranks < self._ranks:
            with _naming_lack_of_memory():
                carried = reshard(carried, self.shapes, self._ranks, ranks, self._device)
        self.leave()
        self._carried = carried

    def export(self) -> Shard:
        """Return views of this rank's rows of the trained weights and Adam's state, valid until the next step."""
        self._onload()
        return {
            f"{kind}/{name}": tensor
            for name, rows in self._rows.items()
            for kind, tensor in (("weight", rows), *self._optimizer.state[rows].items())
        }

    def offload(self) -> None:
        """Move the state to host memory while the slot samples. It comes back by itself when next needed."""
        if not self._offload:
            self.before_change()
            frozen = [local(weight) for weight in self._model.parameters() if not weight.requires_grad]
            reference = self._reference.own_rows if self._reference else []
            self._offload.put([*self.export().values(), *frozen, *reference])

    def abort(self) -> None:
        """Free this rank from a collective that a peer will never join. Call it from another thread. Only NCCL needs
        this, as gloo fails by itself when the peer's sockets close."""
        self._aborted.set()
        if self._device.type == "cuda" and dist.is_initialized():
            with contextlib.suppress(ValueError, AssertionError):  # the group has just been left
                internals.abort_process_groups()

    def leave(self) -> None:
        """Drop the group, whatever state it is in, and free the device."""
        self._drop_model()
        self._aborted.clear()
        internals.clear_sharding_cache()
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()
        torch.cuda.empty_cache()

    def step(self, work: Batch | Share) -> StepResult:
        """Make one update, from the whole batch or from the share of this rank's team."""
        self._onload()
        share = work if isinstance(work, Share) else self._own_share(work)
        batch = share.batch
        computed_tokens = share.computed_tokens
        gradient = GradientPass(self._model, share, self.config.step, self._team, self._reference)
        squares = {
            weight: self._optimizer.state[self._rows[name]]["exp_avg_sq"] for name, weight in self._weights.items()
        }
        with _naming_lack_of_memory():
            grad_norm, noise = gradient.run(squares, self.config.max_grad_norm)
        if self._aborted.is_set():  # an aborted collective may return as if it had worked
            raise RuntimeError("the step was given up")
        finite = math.isfinite(grad_norm)
        updated = computed_tokens > 0 and finite
        if updated:
            self.before_change()
            if batch.growth > 1:
                self._adapt_moments(batch.growth, min(grad_norm, self.config.max_grad_norm))
            self._update(grad_norm, batch.learning_rate)
        self._model.zero_grad()
        if not finite:
            return StepResult(False, grad_norm, computed_tokens, {}, None, None, None, refused_updates=1)
        if not updated:
            return StepResult(False, grad_norm, computed_tokens, {}, None, None, noise)
        return _result(grad_norm, computed_tokens, noise, gradient.drift, share.groups)

    def mark_start(self, batch: Batch) -> Start | None:
        """Call this before the first step, with its batch. It returns None if the batch has no generated token."""
        responses = first_responses(batch)
        if not responses:
            return None
        passes = self._passes(batch.micro_batch_tokens)
        with self._measuring():
            return distance_pass.mark_start(self._model, responses, self.config.step.temperature, passes)

    def kl_from(self, start: Start, micro_batch_tokens: int | None = None) -> float | None:
        """How far the model has moved from the start, in nats a token."""
        with self._measuring():
            return distance_pass.kl_from(start, self._model, self._passes(micro_batch_tokens))

    def part(self, layout: Layout) -> Tensor:
        """Return this rank's part of a bucket, in the dtype that the passes use."""
        self._onload()
        part = torch.empty(sum(part_sizes(layout, self._ranks)), dtype=self.dtype, device=self._device)
        pack(layout, self._rows, self._ranks, part)
        return part

    def fingerprints(self) -> dict[str, int]:
        """Return the fingerprints of this rank's rows, in the dtype that the passes use."""
        self._onload()
        return {name: fingerprint(rows.to(self.dtype)) for name, rows in self._rows.items()}

    def gather(self, layout: Layout, dtype: torch.dtype | None = None) -> Tensor:
        """Return a whole bucket, with a row for each rank's part."""
        self._onload()
        ranks = dist.get_world_size()
        parts = torch.empty(ranks, sum(part_sizes(layout, ranks)), dtype=dtype or self.dtype, device=self._device)
        pack(layout, self._rows, ranks, parts[dist.get_rank()])
        if parts.is_cuda:
            dist.all_gather_into_tensor(parts.view(-1), parts[dist.get_rank()])
        else:  # gloo's all-gather would stage a second copy
            for rank, part in enumerate(parts):
                dist.broadcast(part, rank)
        return parts

    def gather_speed(self) -> float:
        """Return the bytes a second at which the ranks gather a bucket. The first gather only connects them."""
        layout = min(self.layouts, key=lambda each: abs(size_of([each], torch.uint8) - BUCKET_ELEMENTS))
        for _ in range(2):
            started = time.monotonic()
            parts = self.gather(layout)
            float(parts[-1, -1])  # waits for the device
        return parts.nbytes / (time.monotonic() - started)

    def full_weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        for layout in self.layouts:
            yield from unpack(layout, self.gather(layout, dtype).unbind())

    def snapshot(self) -> checkpoint.Snapshot:
        """The caller must see that the snapshot is detached `before_change`."""
        return checkpoint.Snapshot(self.export(), self.shapes, dist.get_rank(), self._ranks)

    def load_checkpoint(self, folder: str) -> int:
        self.before_change()
        return checkpoint.load(self.export(), self._weights, folder)

    def _own_share(self, batch: Batch) -> Share:
        step = self.config.step
        return shares_of(batch, step, self._ranks, not self.takes_trees)[dist.get_rank() // step.context_parallel]

    def _passes(self, micro_batch_tokens: int | None) -> distance_pass.Passes:
        step = self.config.step
        return distance_pass.Passes(micro_batch_tokens or step.micro_batch_tokens, step.context_parallel, self._team)

    def _onload(self) -> None:
        self._offload.bring_back()

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        """Compiled layers run eagerly, or they would be compiled again for a rare pass without gradients."""
        self._onload()
        eager = torch.compiler.set_stance("force_eager") if self.config.compile else contextlib.nullcontext()
        with eager, _naming_lack_of_memory():
            yield

    def _drop_model(self) -> None:
        self._model = self._optimizer = self._reference = None
        self._team = ALONE
        self._weights = {}
        self._rows = {}
        self._carried = {}
        self._offload = Offload(self._device)

    def _adapt_moments(self, growth: float, clipped_norm: float) -> None:
        states = list(self._optimizer.state.values())
        total = torch.stack([state["exp_avg_sq"].sum() for state in states]).sum()
        dist.all_reduce(total)
        steps = int(torch.stack([state["step"] for state in states]).max())
        factors = moment_factors(growth, clipped_norm**2, float(total), steps, self.config.step.adam_betas[1])
        for moment, factor in zip(MOMENTS, factors, strict=True):
            for state in states:
                state[moment].mul_(factor)

    def _update(self, grad_norm: float, learning_rate: float) -> None:
        clip = self.config.max_grad_norm / max(grad_norm, self.config.max_grad_norm)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                self._rows[name].grad = local(weight.grad).mul_(clip) if clip < 1 else local(weight.grad)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _restore(self, carried: Shard | None, rank: int, ranks: int) -> None:
        """Fill the weights, and allocate Adam's state now, so that a lack of memory can't leave an update half done."""
        if carried is None or self.config.lora:
            fill_from(pretrained(self.config), self._model, rank, ranks)
        for name, rows in self._rows.items():
            if carried is None:
                state = {"step": rows.new_zeros(()), **{moment: torch.zeros_like(rows) for moment in MOMENTS}}
            else:
                rows.copy_(carried.pop(f"weight/{name}"))
                state = {kind: carried.pop(f"{kind}/{name}") for kind in ("step", *MOMENTS)}
            self._optimizer.state[rows] = state


@contextlib.contextmanager
def _naming_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        traceback.clear_frames(error.__traceback__)  # they hold the activations, and the group's sockets
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise OutOfMemory(str(error).partition("\n")[0]) from None
        raise


def _result(grad_norm: float, computed_tokens: int, noise: NoiseEstimate | None, own: Drift, groups: int) -> StepResult:
    drifts = [own] * dist.get_world_size()
    dist.all_gather_object(drifts, own)
    parts = [part for drift in drifts for part in drift.token_weights]
    lags = sorted({lag for part in parts for lag in part})
    token_weights = {lag: pooled(part[lag] for part in parts if lag in part) for lag in lags}
    tokens = sum(sums.tokens for sums in token_weights.values())
    on_policy = sum(drift.on_policy_tokens for drift in drifts)
    names = {name: None for drift in drifts for name in drift.metric_sums}
    metrics = {name: sum(drift.metric_sums[name] for drift in drifts) / tokens for name in names}
    return StepResult(
        updated=True,
        grad_norm=grad_norm,
        computed_tokens=computed_tokens,
        token_weights=token_weights,
        sequence_ess=sequence_ess([weight for drift in drifts for weight in drift.sequence_log_weights]),
        logprob_gap=sum(drift.absolute_gap for drift in drifts) / tokens if tokens else None,
        noise=noise,
        on_policy_gap=sum(drift.on_policy_gap for drift in drifts) / on_policy if on_policy else None,
        masked_share=metrics.pop(MASKED, 0.0) if tokens else None,
        loss_metrics=metrics,
        truncated_share=sum(drift.truncated_tokens for drift in drifts) / tokens if tokens else None,
        gain=measured_gain(np.sum([drift.gain_terms for drift in drifts], axis=0), groups),
    )
