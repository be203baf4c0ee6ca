"""Slots that compute nothing, and answer as soon as real ones would. One Ray actor stands in for many of them."""

import asyncio
import heapq
import itertools
import time
from collections import deque
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray
import torch

from controller.observation import DecodeReading
from sampler.rollout import Rollout
from trainer.batch import StepResult
from trainer.ess import WeightSums
from trainer.noise import NoiseEstimate
from trimtab.live.messages import Report
from trimtab.live.trainer_host import Stepped
from trimtab.live.weights import Manifest

RESPONSE_TOKENS, LENGTH_SIGMA = 600, 0.5
WEIGHTS = {f"model.layers.{index // 11}.weight_{index % 11}": torch.Size([4096, 4096]) for index in range(399)}
"""As many as Qwen3-8B has."""


class Engine:
    """A rollout takes `token_s` a token, from the moment that it has a seat."""

    def __init__(self, token_s: float, responses: list[Rollout]) -> None:
        self.report, self._token_s, self._responses = Report(), token_s, responses
        self._rng, self._order = np.random.default_rng(), itertools.count()
        self._waiting: deque[Rollout] = deque()
        self._ending: list[tuple[float, int, Rollout]] = []
        self._seats = self._version = 0

    def generate(self, rollouts: list[Rollout]) -> None:
        self.catch_up()
        self._waiting += rollouts
        self._seat(time.monotonic())

    def set_concurrency(self, rollouts: int) -> None:
        self._seats = rollouts

    def load_weights(self, manifest: Any, version: int, seat: None) -> None:
        self._version, self.report.load_s = version, 0.0

    def catch_up(self) -> None:
        while self._ending and self._ending[0][0] <= time.monotonic():
            ended, _, rollout = heapq.heappop(self._ending)
            self.report.finished.append(rollout)
            self._seat(ended)

    def _seat(self, now: float) -> None:
        while self._waiting and len(self._ending) < self._seats:
            rollout, canned = self._waiting.popleft(), self._responses[self._rng.integers(len(self._responses))]
            rollout.tokens, rollout.logprobs, rollout.loss_mask = canned.tokens, canned.logprobs, canned.loss_mask
            rollout.versions = [self._version] * len(canned.tokens)
            heapq.heappush(self._ending, (now + self._token_s * len(canned.tokens), next(self._order), rollout))


class StandIns:
    """The calls of `Worker`, each with the slot's number in front."""

    def __init__(self, token_s: float, step_s: float) -> None:
        self._token_s, self._step_s = token_s, step_s
        self._engines: dict[int, Engine] = {}
        self._orders: dict[int, asyncio.Event] = {}
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(0, LENGTH_SIGMA, 1000)
        self._responses = [Rollout(0, 0, [], 0) for _ in lengths]
        for response, length in zip(self._responses, RESPONSE_TOKENS * lengths / lengths.mean(), strict=True):
            for token in rng.integers(100, 20_000, round(length)).tolist():
                response.append(token, -1.0, 0)

    async def order(self, slot: int, leg: int, orders: list[Any]) -> None:
        if slot not in self._engines:
            self._engines[slot] = Engine(self._token_s, self._responses)
        for method, arguments in orders:
            getattr(self._engines[slot], method)(*arguments)

    async def poll(self, slot: int, leg: int, wait_s: float = 0.5) -> Report:
        deadline = time.monotonic() + wait_s
        while time.monotonic() < deadline:
            if engine := self._engines.get(slot):
                engine.catch_up()
                if engine.report.finished or engine.report.load_s is not None:
                    report, engine.report = engine.report, Report()
                    report.decode[8] = DecodeReading(10, 1280, 768_000, 300, 10 * self._token_s)
                    return report
            await asyncio.sleep(0.1 if engine and engine._ending else 0.5)
        return Report()

    async def trainer(self, slot: int, leg: int, method: str, *arguments: Any) -> Any:
        if method == "save":
            arguments[0].mkdir(exist_ok=True)
        if method not in ("publish", "step"):
            return None
        manifest = Manifest([list(WEIGHTS.items())], torch.bfloat16, [ray.put([])], dict.fromkeys(WEIGHTS, 2**60))
        if method == "publish":
            return manifest
        await asyncio.sleep(self._step_s)
        result = StepResult(True, 1.0, 10**7, {1: WeightSums(9, 9.0, 9.1)}, 0.9, 0.01, NoiseEstimate(1.0, 2000.0))
        return Stepped(result, manifest, 0.0)


class StandInSlot:
    kv_capacity_tokens = 400_000

    def __init__(self, actor: Any, _: Any, serial: int) -> None:
        def remote(method: str) -> SimpleNamespace:
            return SimpleNamespace(remote=partial(getattr(actor, method).remote, serial))

        self.name, self.retired = f"slot-{serial}", False
        self.sampler = SimpleNamespace(order=remote("order"), poll=remote("poll"), trainer=remote("trainer"))
        self.ranks = self.workers = [self.sampler]

    async def reserve(self, timeout_s: float) -> bool:
        return True

    async def start(self, *_: Any) -> None: ...

    def retire(self) -> None:
        self.retired = True
