"""The sampling half of a slot's worker: an engine, and the report of what it has done."""

import threading
from typing import TYPE_CHECKING, Any

import ray

from controller.observation import DecodeReading
from sampler.engine import Engine, EngineConfig
from sampler.rollout import Rollout
from trainer.buckets import fingerprint
from trainer.config import Lora
from trimtab.inputs.model_files import load_tokenizer
from trimtab.weights.broadcast import Channel, Seat
from trimtab.weights.object_store import Manifest, Weights, confirm
from trimtab.worker.cpu_slots import Pacer
from trimtab.worker.messages import Finished, Report, is_held_out

if TYPE_CHECKING:
    from trimtab.weights.lora_merge import BaseWeights


def make_host(kind: str, config: EngineConfig, lora: Lora | None, pacer: Pacer) -> "SamplerHost":
    engine = _make_engine(kind, config)
    engine.sleep()
    tokenizer = load_tokenizer(config.model)
    if lora is None:
        return SamplerHost(engine, tokenizer, None, pacer)
    from trimtab.weights.lora_merge import BaseWeights

    return SamplerHost(engine, tokenizer, BaseWeights(config.model, lora, config.device), pacer)


def _make_engine(kind: str, config: EngineConfig) -> Engine:
    if kind == "vllm":
        from sampler.vllm_engine import VllmEngine

        return VllmEngine(config)
    from sampler.torch_engine import TorchEngine

    return TorchEngine(config)


class SamplerHost:
    """Only `collect` may be called from another thread than the worker's compute thread."""

    def __init__(self, engine: Engine, tokenizer: Any, base: "BaseWeights | None", pacer: Pacer) -> None:
        """With `base`, what arrives is a LoRA adapter."""
        self.engine, self._tokenizer = engine, tokenizer
        self._base, self._pacer, self._channel = base, pacer, Channel(engine.config.device)
        self._fingerprints: dict[str, int] = {}
        self._report = Report()
        self._finished: list[Rollout] = []
        self._lock = threading.Lock()
        self._news = threading.Event()

    def generate(self, rollouts: list[Rollout]) -> None:
        for rollout in rollouts:
            self.engine.submit(rollout)

    def set_concurrency(self, rollouts: int) -> None:
        self.engine.concurrency = rollouts

    def load_weights(self, stored_manifest: Any, version: int, seat: Seat | None) -> None:
        _, seconds = self._pacer.timed(lambda: self._load(ray.get(stored_manifest), version, seat))
        with self._lock:
            self._report.load_s = seconds
            self._report.broadcast_failed = seat is not None and not self._channel.working
            self._news.set()

    def successor(self) -> "SamplerHost":
        """The same engine, empty and asleep. Whoever still waits for this host's news gets none of the next one's."""
        self.engine.hand_over()
        self._channel.close()
        if not self.engine.asleep:
            self.engine.sleep()
        return SamplerHost(self.engine, self._tokenizer, self._base, self._pacer)

    def release(self) -> None:
        unfinished = self.engine.hand_over()
        self.engine.sleep()
        with self._lock:
            self._report.handed_over = unfinished
            self._news.set()

    def discard(self) -> None:
        rollouts = self.engine.hand_over()
        self.generate(kept := [rollout for rollout in rollouts if is_held_out(rollout)])
        with self._lock:
            self._report.discarded += len(rollouts) - len(kept)
            self._news.set()

    def step(self) -> None:
        step, seconds = self._pacer.timed(self.engine.step)
        reading = DecodeReading(1, step.running, step.kv_tokens, step.prefill_tokens, seconds)
        with self._lock:
            earlier = self._report.decode.get(bucket := step.running.bit_length())
            self._report.decode[bucket] = earlier.plus(reading) if earlier else reading
            if step.finished:
                self._finished += step.finished
                self._news.set()

    def collect(self, timeout_s: float) -> Report:
        """Waits for news, or for the time-out."""
        self._news.wait(timeout_s)
        with self._lock:
            report, finished, self._report, self._finished = self._report, self._finished, Report(), []
            self._news.clear()
        for rollout in finished:
            text = self._tokenizer.decode(rollout.tokens, skip_special_tokens=True)
            report.finished.append(Finished.of(rollout, text))
        return report

    def _load(self, manifest: Manifest, version: int, seat: Seat | None) -> None:
        if self.engine.asleep:
            self.engine.wake()
        elif manifest.fingerprints == self._fingerprints and not seat:  # a step that left the weights alone
            self.engine.version = version
            return
        weights: Weights = self._channel.receive(manifest, seat)
        expected = manifest.fingerprints
        if self._base:
            adapter = dict(weights)
            confirm(adapter.items(), expected)
            weights = _fingerprinted(self._base.merged(adapter, manifest.dtype), expected := {})
        self.engine.load_weights(weights, version)
        confirm(self.engine.read_back_weights(), expected)
        self._fingerprints = manifest.fingerprints


def _fingerprinted(weights: Weights, fingerprints: dict[str, int]) -> Weights:
    for name, weight in weights:
        fingerprints[name] = fingerprint(weight)
        yield name, weight
