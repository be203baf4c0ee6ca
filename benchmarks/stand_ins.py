"""Slots that compute nothing, and answer as soon as real ones would. One Ray actor stands in for many of them."""

import asyncio
import heapq
import random
import time
from array import array
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from controller.observation import DecodeReading
from sampler.rollout import Rollout
from trainer.batch import StepResult
from trainer.ess import WeightSums
from trainer.noise import NoiseEstimate
from trimtab.cluster.weights.object_store import Manifest
from trimtab.cluster.worker.messages import Call, Later, Report
from trimtab.cluster.worker.trainer_role import Published, Stepped, TrainerRole

RESPONSE_TOKENS = 600
LENGTH_SIGMA = 0.5
POLL_EVERY_S = 0.2
WEIGHTS = {f"model.layers.{index // 11}.weight_{index % 11}": torch.Size([4096, 4096]) for index in range(399)}
"""As many as Qwen3-8B has."""


class Engine:
    """A rollout takes `token_s` a token, from the moment that it has a seat."""

    def __init__(self, token_s: float, responses: list[Rollout]) -> None:
        self.report = Report()
        self._token_s = token_s
        self._responses = responses
        self._waiting: deque[Rollout] = deque()
        self._ending: list[tuple[float, int, int, Rollout]] = []
        self._seats = self._version = 0

    def generate(self, rollouts: list[Rollout]) -> None:
        self.catch_up()
        self._waiting += rollouts
        self._seat(time.monotonic())

    def set_concurrency(self, rollouts: int) -> None:
        self._seats = rollouts

    def load_weights(self, manifest: Any, version: int, transport: Any) -> None:
        self._version = version
        self.report.load_s = 0.0

    def catch_up(self) -> bool:
        """Returns whether there is news."""
        while self._ending and self._ending[0][0] <= time.monotonic():
            ended, *_, rollout = heapq.heappop(self._ending)
            self.report.finished.append(rollout)
            self._seat(ended)
        return bool(self.report.finished) or self.report.load_s is not None

    def _seat(self, now: float) -> None:
        while self._waiting and len(self._ending) < self._seats:
            rollout = self._waiting.popleft()
            canned = random.choice(self._responses)
            versions = array("i", [self._version]) * len(canned.tokens)
            response = canned.tokens, canned.logprobs, versions, canned.loss_mask, canned.text
            finished = Rollout(rollout.group_id, rollout.index, rollout.prompt, rollout.max_tokens, *response)
            ends_at = now + self._token_s * len(canned.tokens)
            heapq.heappush(self._ending, (ends_at, rollout.group_id, rollout.index, finished))


def canned_responses(count: int) -> list[Rollout]:
    lengths = np.random.default_rng(0).lognormal(0, LENGTH_SIGMA, count)
    responses = []
    for length in np.rint(RESPONSE_TOKENS * lengths / lengths.mean()).astype(int).tolist():
        rollout = Rollout(0, 0, [], length, text=" hen" * length)
        responses.append(rollout)
        for _ in range(length):
            rollout.append(1000, -1.0, 0)
    return responses


class StandIns:
    """The calls of `Worker`, each with the slot's number in front."""

    def __init__(self, token_s: float, step_s: float) -> None:
        self._token_s = token_s
        self._step_s = step_s
        self._engines: dict[int, Engine] = defaultdict(partial(Engine, token_s, canned_responses(1000)))

    async def order_sampler(self, slot: int, attempt: int, orders: list[Call]) -> None:
        for method, arguments in orders:
            getattr(self._engines[slot], method.__name__)(*arguments)

    async def poll(self, slot: int, attempt: int, wait_s: float) -> Report:
        engine = self._engines[slot]
        deadline = time.monotonic() + wait_s
        while not engine.catch_up():
            if time.monotonic() > deadline:
                return Report()
            await asyncio.sleep(POLL_EVERY_S)
        report = engine.report
        engine.report = Report()
        report.decode[8] = DecodeReading(10, 1280, 768_000, 300, 10 * self._token_s)
        return report

    async def call_trainer(self, slot: int, attempt: int, call: Call) -> Any:
        if call.method is TrainerRole.save_model:
            call.arguments[0].mkdir(exist_ok=True)
        if call.method is TrainerRole.join:
            return True
        if call.method not in (TrainerRole.publish, TrainerRole.step):
            return None
        manifest = Manifest([list(WEIGHTS.items())], torch.bfloat16, [], dict.fromkeys(WEIGHTS, 2**60), {})
        if call.method is TrainerRole.publish:
            return Published(manifest, Later(0))
        await asyncio.sleep(self._step_s)
        result = StepResult(True, 1.0, 10**7, {1: WeightSums(9, 9.0, 9.1)}, 0.9, 0.01, NoiseEstimate(1.0, 2000.0))
        return Stepped(result, Published(manifest, Later(0)), 0.0)

    async def trainer_result(self, slot: int, later: Later) -> int:
        return 0


class StandInSlot:
    kv_capacity_tokens = 400_000
    node = ""

    def __init__(self, actor: Any, _: Any, serial: int) -> None:
        def remote(method: str) -> SimpleNamespace:
            return SimpleNamespace(remote=partial(getattr(actor, method).remote, serial))

        self.name = f"slot-{serial}"
        self.retired = False
        calls = "order_sampler", "poll", "call_trainer", "trainer_result"
        self.sampler = SimpleNamespace(**{name: remote(name) for name in calls})
        self.ranks = self.workers = [self.sampler]

    async def reserve(self, timeout_s: float) -> bool:
        return True

    async def start(self, *_: Any) -> None: ...

    def retire(self) -> None:
        self.retired = True
