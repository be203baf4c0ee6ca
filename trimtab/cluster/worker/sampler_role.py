"""The sampling half of a worker. It carries out the driver's orders on an engine, and reports what happened."""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from itertools import chain
from typing import TYPE_CHECKING

import ray
import torch

from controller.observation import DecodeReading
from sampler.engine import Engine, EngineConfig
from sampler.rollout import Rollout
from trainer.background import Background
from trainer.buckets import Buckets, NamedWeights, fingerprint, unpacked_on
from trainer.config import Lora
from trimtab.cluster.weights.broadcast import Channel
from trimtab.cluster.weights.object_store import Manifest, confirm
from trimtab.cluster.weights.staging import Staging
from trimtab.cluster.weights.transport import Transport
from trimtab.cluster.worker.cpu_slots import Pacer
from trimtab.cluster.worker.idle_cores import IdleCores
from trimtab.cluster.worker.messages import Report, is_held_out
from trimtab.data.model_files import load_tokenizer
from trimtab.data.reply_text import ReplyText
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports

if TYPE_CHECKING:
    from trimtab.cluster.weights.lora_merge import BaseWeights

PROMPT_S = 0.01
"""Small weights arrive within this time, unless an engine step competes with them for the interpreter."""
RELEASE_S = 30.0
"""The processes of a slot that has just been replaced may hold its memory for this long."""
OWN_CONTEXT_BYTES = 1.5e9


def start_sampler(kind: str, config: EngineConfig, lora: Lora | None, pacer: Pacer, most_threads: int) -> "SamplerRole":
    """Load an engine. The imports are here because the driver imports this module too, to name its methods."""
    with heavy_imports():
        from sampler.torch_engine import TorchEngine
        from sampler.vllm_engine import VllmEngine
        from trimtab.cluster.weights.lora_merge import BaseWeights

    if config.device == "cuda":
        wait_for_free_memory(config.gpu_memory_share)
    engine = VllmEngine(config) if kind == "vllm" else TorchEngine(config)
    engine.sleep()
    base = BaseWeights(config.model, lora, config.device) if lora else None
    tokenizer = load_tokenizer(config.model)
    engine.decode_with(tokenizer.decode)
    cores = IdleCores(1 if kind == "vllm" else most_threads)  # vLLM sizes its buffers for the threads that it has
    return SamplerRole(engine, ReplyText(tokenizer), base, pacer, cores)


def wait_for_free_memory(share: float) -> None:
    """Refuse a GPU that another program uses. Ray doesn't know of that one, and vLLM would just shrink its cache."""
    deadline = time.monotonic() + RELEASE_S
    while True:
        free, total = torch.cuda.mem_get_info()
        if free >= min(share * total, total - OWN_CONTEXT_BYTES):
            return
        if time.monotonic() > deadline:
            raise InputError(
                f"GPU {os.environ.get('CUDA_VISIBLE_DEVICES', '0')} of {socket.gethostname()} has only "
                f"{free / 1e9:.1f} of its {total / 1e9:.1f} GB free, which is less than rollout.gpu_memory_share. "
                "Another program is using it; end that, or name other GPUs in CUDA_VISIBLE_DEVICES"
            )
        time.sleep(1)


class SamplerRole:
    """Every method but `collect` must run on the worker's compute thread."""

    def __init__(
        self, engine: Engine, text: ReplyText, base: "BaseWeights | None", pacer: Pacer, cores: IdleCores
    ) -> None:
        """With `base`, the trainer sends only a LoRA adapter, which is merged into those weights."""
        self.engine = engine
        self._text = text
        self._cores = cores
        self._base = base
        self._pacer = pacer
        self._channel = Channel(engine.config.device)
        self._staging = Staging(engine.config.device)
        self._receiving = Background(engine.config.device)
        self._fingerprints: dict[str, int] = {}
        self._report = Report()
        self._lock = threading.Lock()
        self._news = threading.Event()

    @property
    def has_work(self) -> bool:
        return self.engine.version is not None and self.engine.busy

    def generate(self, rollouts: list[Rollout]) -> None:
        for rollout in rollouts:
            self.engine.submit(rollout)

    def set_concurrency(self, rollouts: int) -> None:
        self.engine.concurrency = rollouts

    def load_weights(self, manifest: "ray.ObjectRef[Manifest]", version: int, transport: Transport) -> None:
        """Wake the engine if it is asleep, load the weights, and check that they arrived.

        Running rollouts go on under the old weights while the new ones travel. Only the pause is reported.
        """
        published = ray.get(manifest)
        if self.engine.asleep or published.fingerprints != self._fingerprints or transport.collective:
            buckets = self._received_while_sampling(published, transport)
            _, seconds = self._pacer.timed(lambda: self._load(published, buckets(), version))
        else:  # the step changed no weight
            self.engine.version = version
            seconds = 0.0
        with self._lock:
            self._report.load_s = seconds
            self._report.broadcast_failed = transport.collective and not self._channel.working
            self._news.set()

    def release(self) -> None:
        """Hand the unfinished rollouts back to the driver, and put the engine to sleep."""
        unfinished = self.engine.hand_over()
        self.engine.sleep()
        self._channel.close()
        with self._lock:
            self._report.handed_over = unfinished
            self._news.set()

    def discard(self) -> None:
        """Drop every training rollout. Those of an evaluation go on."""
        rollouts = self.engine.hand_over()
        kept = [rollout for rollout in rollouts if is_held_out(rollout)]
        self.generate(kept)
        with self._lock:
            self._report.discarded += len(rollouts) - len(kept)
            self._news.set()

    def step(self) -> None:
        """Generate one more token for each running rollout."""
        self._cores.adjust()
        step, seconds = self._pacer.timed(self.engine.step)
        reading = DecodeReading(1, step.running, step.kv_tokens, step.prefill_tokens, seconds)
        bucket = step.running.bit_length()
        with self._lock:
            earlier = self._report.decode.get(bucket)
            self._report.decode[bucket] = earlier.plus(reading) if earlier else reading
            self._report.kv_tokens = step.kv_tokens - sum(rollout.context_tokens for rollout in step.finished)
            if step.finished:
                self._report.finished += step.finished
                self._news.set()

    def collect(self, timeout_s: float) -> Report:
        """Wait for news or for the time-out, and return the report so far with its responses decoded."""
        self._news.wait(timeout_s)
        with self._lock:
            report, self._report = self._report, Report()
            self._news.clear()
        for rollout in report.finished:
            rollout.text = self._text.decode(rollout.tokens)
        return report

    def emptied(self) -> "SamplerRole":
        """Return a new role for the same engine, empty and asleep. A stale poll can't take the new role's reports."""
        self.engine.hand_over()
        self._channel.close()
        if not self.engine.asleep:
            self.engine.sleep()
        return SamplerRole(self.engine, self._text, self._base, self._pacer, self._cores)

    def _received_while_sampling(self, manifest: Manifest, transport: Transport) -> Callable[[], Buckets]:
        buckets = transport.receive(manifest, self._channel)
        if not (self.has_work and self._staging.has_room(manifest.nbytes)):
            return lambda: buckets
        stage = self._staging.begin(manifest.layouts, manifest.dtype, len(manifest.indexes))
        arrived = self._receiving.submit(lambda: [(layout, [*map(stage, parts)]) for layout, parts in buckets])
        wait([arrived], PROMPT_S)
        while self.has_work and not arrived.done():
            self.step()
        return arrived.result

    def _load(self, manifest: Manifest, buckets: Buckets, version: int) -> None:
        if self.engine.asleep:
            self.engine.wake()
        weights = unpacked_on(self.engine.config.device, buckets)
        expected = manifest.fingerprints
        if self._base:
            adapter = dict(weights)
            confirm(adapter.items(), expected)
            expected = {}  # filled as the merged weights pass
            weights = _fingerprinted(self._base.merged(adapter, manifest.dtype), expected)
        self.engine.load_weights(chain(weights, manifest.stored_buffers()), version)
        confirm(self.engine.read_back_weights(), expected)
        self._fingerprints = manifest.fingerprints


def _fingerprinted(weights: NamedWeights, fingerprints: dict[str, int]) -> NamedWeights:
    for name, weight in weights:
        fingerprints[name] = fingerprint(weight)
        yield name, weight
