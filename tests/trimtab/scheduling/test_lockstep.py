"""Under `sync`, nothing that decides a result is left to timing. `live/test_repeating.py` has whole runs."""

import random
import time
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from controller.knobs import Knobs
from sampler.engine import EngineConfig
from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from tests.trimtab.commands import ROOT
from tests.trimtab.scheduling.chaos import Chaos
from trimtab.cluster import slot
from trimtab.cluster.worker.actor import Worker
from trimtab.cluster.worker.cpu_slots import Pacer
from trimtab.cluster.worker.idle_cores import IdleCores
from trimtab.cluster.worker.messages import Call, Setup
from trimtab.cluster.worker.sampler_role import SamplerRole
from trimtab.config.policy_file import load_policy
from trimtab.scheduling.ledger import Outcome


class SyncChaos(Chaos):
    """Events come in any order, but no slot is lost, and a group's reward follows from its number."""

    def __init__(self, seed, replaces):
        super().__init__(random.Random(seed), slots=3, group_size=8, max_groups=60)
        self.replaces, self.given, self.batches = replaces, [], []

    def random_knobs(self):
        return self.policy.starting_knobs(Knobs(1, 10, 4, 2), self.limits)

    def random_policy(self):
        return load_policy("sync")

    def lose_a_slot(self):
        pass

    gain_a_slot = lose_a_slot

    def score(self, group):
        equal = self.replaces and group % 3 == 0
        self.coordinator.scored(group, Outcome(self.oldest[group], 5, [1], equal, replaced=equal), self.now)

    def generate(self, slot, ticket):
        self.given.append((self.now, (slot, ticket.id, bool(self.running[slot] or self.held))))
        super().generate(slot, ticket)

    def train(self, tickets, version, learning_rate_scale):
        self.batches.append([ticket.id for ticket in tickets])
        super().train(tickets, version, learning_rate_scale)


@pytest.mark.parametrize("replaces", [False, True])
def test_each_engine_gets_the_same_groups_together_in_any_order_of_events(replaces):
    def outcome(seed):
        chaos = SyncChaos(seed, replaces)
        chaos.run()
        return [[order for _, order in deal] for _, deal in groupby(chaos.given, itemgetter(0))], chaos.batches

    deals, batches = outcome(0)
    assert all(outcome(seed) == (deals, batches) for seed in range(1, 20))
    assert deals[0] == [(group % 3, group, False) for group in range(10)]
    assert not any(engine_is_busy for deal in deals for *_, engine_is_busy in deal)


def test_groups_that_are_sent_together_start_together(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(ROOT / "examples/quickstart/model")

    def responses(pause_s):
        def orders():
            for group in range(3):
                yield Call(SamplerRole.generate, ([Rollout(group, index, [3, 4 + group], 6) for index in range(2)],))
                time.sleep(pause_s)

        engine = TorchEngine(EngineConfig(tiny_model, "cpu", "float32", 1.0, frozenset(), 32, 8))
        worker, finished = Worker(), []
        worker._sampler, worker._hang_timeout_s = SamplerRole(engine, tokenizer, None, Pacer(None), IdleCores(1)), 600
        worker.order_sampler(0, orders())
        while len(finished) < 6:
            finished += worker.poll(0, 1.0).finished
        return [(each.group_id, each.index, each.tokens, each.logprobs) for each in finished]

    assert responses(pause_s=0.05) == responses(pause_s=0)


@pytest.mark.parametrize(("cores", "most_threads", "fixed"), [(2, 4, 1), (8, 4, 2), (64, 4, 4), (64, 1, None)])
def test_the_threads_dont_follow_the_idle_cores(monkeypatch, cores, most_threads, fixed):
    monkeypatch.setattr(slot.os, "sched_getaffinity", lambda _: set(range(cores)))
    setup = slot.with_fixed_threads(Setup("0", Path(), Path(), "", "", None, 1.0, most_threads), slots=4)
    assert (setup.most_threads, setup.fixed_threads) == (1, fixed)
