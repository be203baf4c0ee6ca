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
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from controller.model.memory import Training, trainer_budget
from sampler.engine import EngineConfig
from sampler.torch_engine import TorchEngine
from trainer.background import Background, pinned
from trainer.batch import Batch, Group, OutOfMemory
from trainer.buckets import fingerprint, unpacked_on
from trainer.checkpoint import write_index
from trainer.config import ADAM_BETAS, LARGEST_GAP, StepConfig, TrainerConfig
from trainer.rank import TrainerRank
from trimtab.config.gpus import GPUS
from trimtab.gpu_check import workload
from trimtab.gpu_check.padded import PaddedTrainer
from trimtab.gpu_check.workload import Workload, made_up_groups, response_tokens, sampled_groups, useful_flops

RATE, TIMED_STEPS, ENGINE_SHARE = 1e-4, 2, 0.35
MEMORY_TOLERANCE = 1.05


class Line(NamedTuple):
    what: str
    passed: bool | None
    """None for a figure that is only reported."""
    detail: str
    value: float | None = None


def run_checks(work: Workload, device: str, scratch: Path) -> Iterator[Line]:
    """A stage that raises fails, and the later ones still run."""
    checks = Checks(work, device, scratch)
    for stage in (checks.both_roles, checks.padded_speed, checks.trainer_speed):
        try:
            yield from stage()
        except Exception as error:
            traceback.print_exc()
            yield Line(f"The rest of {stage.__name__}", False, repr(error)[:200])
        gc.collect()
        torch.cuda.empty_cache()


class Checks:
    def __init__(self, work: Workload, device: str, scratch: Path) -> None:
        self._work, self._device, self._scratch, self._on_cuda = work, device, scratch, device == "cuda"
        self._dtype, self._rng = "bfloat16" if self._on_cuda else "float32", np.random.default_rng(0)
        workload.write_model(work.shape, device, model := scratch / "model")
        step = StepConfig(micro_batch_tokens=work.pass_tokens)
        self._config = TrainerConfig(str(model), device, self._dtype, step, 1e9, activation_checkpointing=True)
        self._timed = [made_up_groups(work, self._rng) for _ in range(1 + TIMED_STEPS)]
        self._padded_s = math.inf

    def both_roles(self) -> Iterator[Line]:
        """Sample, train, lend the device to the engine, update it, and train again, as a run on one GPU does."""
        work, largest, context = (
            self._work,
            LARGEST_GAP[self._dtype],
            self._work.prompt_tokens + self._work.sampled_tokens,
        )
        torch.cuda.empty_cache()
        settings = self._config.model, self._device, self._dtype, 1.0, frozenset[int](), context, 512
        engine, started = TorchEngine(EngineConfig(*settings, gpu_memory_share=ENGINE_SHARE)), self._now()
        groups = sampled_groups(engine, work, self._rng)
        speed = response_tokens(groups) / (self._now() - started)
        yield Line("The torch engine", None, f"{speed:,.0f} tokens/s, for {sum(map(len, groups))} rollouts", speed)
        engine.sleep()
        expected = {name: each.cpu() for name, each in self._padded().gradient(groups).items()}

        with self._rank(self._config) as rank:
            gap = rank.step(Batch(groups, 0, RATE)).on_policy_gap
            yield _within("Both roles' log-probabilities agree", gap, largest)
            yield _within("The gradient is that of a padded step", _gradient_error(rank, expected), largest)

            state, sent, held = _fingerprints(rank), rank.fingerprints(), self._allocated()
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

            (folder := self._scratch / "checkpoint").mkdir()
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
        for recompute, cudnn in ((True, False), (False, False), (False, True))[: 3 if self._on_cuda else 2]:
            (padded.model.gradient_checkpointing_enable if recompute else padded.model.gradient_checkpointing_disable)()
            torch.backends.cuda.enable_cudnn_sdp(cudnn)
            what = f"A padded step{', recomputing' * recompute}{', with cuDNN' * cudnn}"
            try:
                seconds = self._time(padded.step)
            except torch.OutOfMemoryError:
                yield Line(what, None, "it doesn't fit")
                continue
            self._padded_s = min(self._padded_s, seconds)
            yield self._speed(what, seconds)

    def trainer_speed(self) -> Iterator[Line]:
        """These steps measure gradient noise too, as a run's do."""
        for recompute, compiled in ((True, False), (False, False), (False, True))[: 2 + self._work.compiles]:
            what = f"The trainer{', recomputing' * recompute}{', compiled' * compiled}"
            with self._rank(replace(self._config, activation_checkpointing=recompute, compile=compiled)) as rank:
                try:
                    seconds = self._time(lambda groups, rank=rank: rank.step(Batch(groups, 0, 0.0)))  # type: ignore[misc]
                except OutOfMemory:
                    yield Line(what, False if recompute else None, "it doesn't fit")
                    continue
                line = self._speed(what, seconds)
                times = f", {self._padded_s / seconds:.2f} times the best padded step" * (self._padded_s < math.inf)
                yield line._replace(detail=line.detail + times)
                if self._on_cuda:
                    yield self._memory(recompute)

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
        stage = pinned if self._on_cuda else Tensor.clone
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
        speed, name = response_tokens(groups) / seconds, torch.cuda.get_device_name() if self._on_cuda else ""
        flops, known = useful_flops(self._work, groups) / seconds, [each for each in GPUS if each in name]
        usage = (
            f"{flops / GPUS[max(known, key=len)].bfloat16_flops:.0%} MFU" if known else f"{flops / 1e12:.3g} TFLOP/s"
        )
        return Line(what, None, f"{speed:,.0f} response tokens/s, {usage}", speed)

    def _memory(self, recompute: bool) -> Line:
        budget = trainer_budget(self._work.shape, Training(self._work.pass_tokens, checkpointing=recompute), 1)
        predicted, peak = sum(budget.values()) - budget["sleeping engine"], torch.cuda.max_memory_allocated()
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
    state, error, size = rank.export(), 0.0, 0.0
    for name, gradient in expected.items():
        ours = state[f"exp_avg/{name}"] / (1 - ADAM_BETAS[0])
        error += float((ours - gradient.to(ours.device)).norm()) ** 2
        size += float(gradient.norm()) ** 2
    return math.sqrt(error / size)
