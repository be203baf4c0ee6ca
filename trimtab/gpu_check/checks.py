"""The GPU check's stages. Only one of the engine, the padded step and the trainer holds the device at a time."""

import contextlib
import gc
import math
import secrets
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sampler.engine import EngineConfig
from sampler.torch_engine import TorchEngine
from trainer import fused, varlen
from trainer.background import Background
from trainer.batch import Batch, Group, OutOfMemory
from trainer.buckets import fingerprint, size_of, unpacked_on
from trainer.checkpoint import write_index
from trainer.config import ADAM_BETAS, LARGEST_GAP, StepConfig, TrainerConfig
from trainer.pinned import ALIGNMENT, Arena
from trainer.rank import TrainerRank
from trimtab.config.gpus import GPUS
from trimtab.data.memory import Training, trainer_budget
from trimtab.gpu_check import workload
from trimtab.gpu_check.padded import PaddedTrainer
from trimtab.gpu_check.whole_run import whole_run
from trimtab.gpu_check.workload import Line, Workload, made_up_groups, response_tokens, sampled_groups, useful_flops

RATE = 1e-4
TIMED_STEPS = 2
ENGINE_SHARE = 0.35
MEMORY_TOLERANCE = 1.05


def run_checks(work: Workload, device: str, scratch: Path) -> Iterator[Line]:
    """A stage that raises fails, and the later ones still run."""
    checks = Checks(work, device, scratch)
    for stage in (checks.both_roles, checks.padded_speed, checks.trainer_speed, checks.a_whole_run):
        try:
            yield from stage()
        except Exception as error:
            traceback.print_exc()
            yield Line(f"The rest of {stage.__name__}", False, repr(error)[:200])
        gc.collect()
        torch.cuda.empty_cache()


class Checks:
    def __init__(self, work: Workload, device: str, scratch: Path) -> None:
        self._work = work
        self._device = device
        self._scratch = scratch
        self._on_cuda = device == "cuda"
        self._dtype = "bfloat16" if self._on_cuda else "float32"
        self._rng = np.random.default_rng(0)
        model = scratch / "model"
        workload.write_model(work.shape, device, model)
        step = StepConfig(micro_batch_tokens=work.pass_tokens)
        self._config = TrainerConfig(str(model), device, self._dtype, step, 1e9, activation_checkpointing=True)
        self._timed = [made_up_groups(work, self._rng) for _ in range(1 + TIMED_STEPS)]
        self._padded_s = math.inf

    def both_roles(self) -> Iterator[Line]:
        """Sample, train, lend the device to the engine, update it, and train again, as a run on one GPU does."""
        work = self._work
        largest = LARGEST_GAP[self._dtype]
        torch.cuda.empty_cache()
        engine = self._engine()
        started = self._now()
        groups = sampled_groups(engine, work, self._rng)
        speed = response_tokens(groups) / (self._now() - started)
        yield Line("The torch engine", None, f"{speed:,.0f} tokens/s, for {sum(map(len, groups))} rollouts", speed)
        engine.sleep()
        expected = {name: each.cpu() for name, each in self._padded().gradient(groups).items()}

        with self._rank(self._config) as rank:
            gap = rank.step(Batch(groups, 0, RATE)).on_policy_gap
            yield _within("Both roles' log-probabilities agree", gap, largest)
            yield _within("The gradient is that of a padded step", _gradient_error(rank, expected), largest)

            state = _fingerprints(rank)
            sent = rank.fingerprints()
            held = self._allocated()
            buckets = self._staged(rank)
            rank.offload()
            if self._on_cuda:
                left = self._allocated() / held
                yield Line("Offloading frees the GPU", left < 0.1, f"{left:.1%} of {held / 1e9:.1f} GB is left", left)
            engine.wake()
            engine.load_weights(unpacked_on(self._device, buckets), 1)
            loaded = {name: fingerprint(weight) for name, weight in engine.read_back_weights()}
            yield Line("The engine wakes, and loads the update", loaded == sent, f"{len(sent)} weights")
            groups = sampled_groups(engine, work, self._rng)
            engine.sleep()
            yield Line("The trainer's state comes back whole", _fingerprints(rank) == state, "bit for bit")

            rank.abort()
            rank.hand_on(1)
            rank.join(str(self._scratch / secrets.token_hex(4)), 0, 1, 1)
            yield Line("It outlives an aborted process group", _fingerprints(rank) == state, "bit for bit")

            folder = self._scratch / "checkpoint"
            folder.mkdir()
            snapshot = rank.snapshot()
            rank.before_change = snapshot.detach
            writing = Background(self._device).submit(partial(snapshot.write, str(folder)))
            gap = rank.step(Batch(groups, 1, RATE)).on_policy_gap
            yield _within("They agree after the update", gap, largest)
            whole = write_index(str(folder), [writing.result()]) == rank.load_checkpoint(str(folder))
            yield Line(
                "A checkpoint that is written beside a step", whole and _fingerprints(rank) == state, "bit for bit"
            )

    def padded_speed(self) -> Iterator[Line]:
        """The trainer is compared with the fastest of these."""
        padded = self._padded()
        variants = [("A padded step, recomputing", True, False), ("A padded step", False, False)]
        if self._on_cuda:
            variants.append(("A padded step, with cuDNN", False, True))
        for what, recompute, cudnn in variants:
            if recompute:
                padded.model.gradient_checkpointing_enable()
            else:
                padded.model.gradient_checkpointing_disable()
            torch.backends.cuda.enable_cudnn_sdp(cudnn)
            try:
                seconds = self._time(padded.step)
            except torch.OutOfMemoryError:
                yield Line(what, None, "it doesn't fit")
                continue
            self._padded_s = min(self._padded_s, seconds)
            yield self._speed(what, seconds)

    def trainer_speed(self) -> Iterator[Line]:
        """These steps measure gradient noise too, as a run's do."""
        variants: list[tuple[str, bool, bool | None]]
        variants = [("The trainer, recomputing", True, None), ("The trainer", False, None)]
        if self._on_cuda:
            variants.append(("The trainer, recomputing, unfused", True, False))
        for what, recompute, compiled in variants:
            with self._rank(replace(self._config, activation_checkpointing=recompute, compile=compiled)) as rank:
                try:
                    seconds = self._time(lambda groups, rank=rank: rank.step(Batch(groups, 0, 0.0)))  # type: ignore[misc]
                except OutOfMemory:
                    yield Line(what, False if recompute else None, "it doesn't fit")
                    continue
                line = self._speed(what, seconds)
                if self._padded_s < math.inf:
                    speedup = self._padded_s / seconds
                    line = line._replace(detail=f"{line.detail}, {speedup:.2f} times the best padded step")
                yield line
                if self._on_cuda:
                    yield self._memory(recompute, is_fused=compiled is None)
        if self._on_cuda:
            yield self._kernels()

    def a_whole_run(self) -> Iterator[Line]:
        return whole_run(self._work.run_shape, self._device, self._scratch / "whole-run")

    def _kernels(self) -> Line:
        shape = self._work.shape
        heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        query, key, value = (
            torch.empty(1, each, shape.head_dim, dtype=torch.bfloat16, device="cuda") for each in heads
        )
        missing = [kernel.function.__name__ for kernel in fused.KERNELS if kernel.failed]
        missing += [] if varlen.has_kernel(query, key, value) else ["varlen_attn"]
        return Line("Its fast kernels", None, f"it does without {', '.join(missing)}" if missing else "all are in use")

    def _engine(self) -> TorchEngine:
        config = EngineConfig(
            model=self._config.model,
            device=self._device,
            dtype=self._dtype,
            temperature=1.0,
            stop_tokens=frozenset(),
            max_context_tokens=self._work.prompt_tokens + self._work.sampled_tokens,
            max_concurrency=512,
            gpu_memory_share=ENGINE_SHARE,
        )
        return TorchEngine(config)

    def _padded(self) -> PaddedTrainer:
        padded = PaddedTrainer(self._config.model, self._device, getattr(torch, self._dtype), self._work.pass_tokens)
        padded.model.gradient_checkpointing_enable()
        return padded

    @contextlib.contextmanager
    def _rank(self, config: TrainerConfig) -> Iterator[TrainerRank]:
        gc.collect()
        rank = TrainerRank(config)
        try:
            rank.join(str(self._scratch / secrets.token_hex(4)), 0, 1)
            yield rank
        finally:
            rank.leave()

    def _staged(self, rank: TrainerRank) -> list[tuple[list[tuple[str, torch.Size]], list[Tensor]]]:
        """Take the weights through host memory on another thread, as a sync does."""
        stage = Arena(size_of(rank.layouts, rank.dtype) + ALIGNMENT * len(rank.layouts), self._device).copy_of
        background = Background(self._device)
        return [(layout, [*background.submit(partial(stage, rank.gather(layout))).result()]) for layout in rank.layouts]

    def _time(self, step: Callable[[list[Group]], object]) -> float:
        """The first batch only warms up."""
        step(self._timed[0])
        if self._on_cuda:
            torch.cuda.reset_peak_memory_stats()
        started = self._now()
        for groups in self._timed[1:]:
            step(groups)
        return self._now() - started

    def _speed(self, what: str, seconds: float) -> Line:
        groups = [group for batch in self._timed[1:] for group in batch]
        speed = response_tokens(groups) / seconds
        name = torch.cuda.get_device_name() if self._on_cuda else ""
        flops = useful_flops(self._work, groups) / seconds
        known = [each for each in GPUS if each in name]
        if known:
            peak_flops = GPUS[max(known, key=len)].bfloat16_flops
            usage = f"{flops / peak_flops:.0%} MFU"
        else:
            usage = f"{flops / 1e12:.3g} TFLOP/s"
        return Line(what, None, f"{speed:,.0f} response tokens/s, {usage}", speed)

    def _memory(self, recompute: bool, is_fused: bool) -> Line:
        budget = trainer_budget(
            self._work.shape, Training(self._work.pass_tokens, checkpointing=recompute, fused=is_fused), 1
        )
        predicted = sum(budget.values()) - budget["sleeping engine"]
        peak = torch.cuda.max_memory_allocated()
        detail = f"{peak / 1e9:.1f} GB, and {predicted / 1e9:.1f} were predicted"
        return Line("  Its memory is within the budget", peak <= MEMORY_TOLERANCE * predicted, detail, peak)

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated() if self._on_cuda else 0

    def _now(self) -> float:
        if self._on_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()


def _within(what: str, gap: float | None, largest: float) -> Line:
    return Line(what, gap is not None and gap < largest, f"{math.nan if gap is None else gap:.2g} apart", gap)


def _fingerprints(rank: TrainerRank) -> dict[str, int]:
    return {key: fingerprint(rows) for key, rows in rank.export().items()}


def _gradient_error(rank: TrainerRank, expected: dict[str, Tensor]) -> float:
    """The relative error. After one step, Adam's first moment is a known share of the gradient."""
    state = rank.export()
    error = 0.0
    size = 0.0
    for name, gradient in expected.items():
        ours = state[f"exp_avg/{name}"] / (1 - ADAM_BETAS[0])
        error += float((ours - gradient.to(ours.device)).norm()) ** 2
        size += float(gradient.norm()) ** 2
    return math.sqrt(error / size)
