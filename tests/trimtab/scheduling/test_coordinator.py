import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controller.knobs import Knobs
from controller.observation import TrainerReading
from controller.policy import Policy
from tests.trimtab.scheduling.chaos import Chaos, EpisodeChaos
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Outcome


@pytest.mark.parametrize("kind", [Chaos, EpisodeChaos])
@settings(max_examples=250)
@given(seed=st.integers(0, 2**32), slots=st.integers(1, 6), group_size=st.integers(1, 4))
def test_the_laws_hold_under_any_order_of_completions_knob_changes_lending_pools_and_lost_slots(
    kind, seed, slots, group_size
):
    """Chaos itself asserts, at each event: bounded staleness, a balanced ledger, one role a slot, no deadlock."""
    chaos = kind(random.Random(seed), slots, group_size, max_groups=80)
    chaos.run()
    counts = chaos.scheduler.ledger.counts()
    assert (counts["trained"], counts["outstanding"]) == (80, 0)
    assert chaos.fates == dict.fromkeys(range(counts["issued"]), 1)
    joined_s, gone_s = (sum(max(0, chaos.ended_s - at) for at in times) for times in (chaos.joined_s, chaos.gone_s))
    assert chaos.slot_s == pytest.approx(joined_s - gone_s)


@pytest.mark.parametrize(("refill_s", "assigned"), [(0, 8), (2, 8 + 4), (60, 8 + 8)])
def test_a_sampler_gets_a_queue_of_what_it_finishes_during_a_refill(refill_s, assigned):
    class Steady(Chaos):
        def random_knobs(self):
            return Knobs(trainers=1, batch_groups=8, max_staleness=4, concurrency=8)

        def random_policy(self):
            return Policy()

    executor = Steady(random.Random(0), slots=2, group_size=1, max_groups=80)
    scheduler = executor.scheduler
    coordinator = Coordinator(scheduler, executor.limits, executor, executor, refill_s)
    coordinator.start()
    coordinator.loaded(1, 0.0, now=0.0)
    coordinator.sampled(1, 8, now=3.0)
    for group in range(8):
        scheduler.scored(group, Outcome(0, 5, [1], False), now=3.0)
    scheduler.take_batch()
    coordinator.stepped(TrainerReading(1.0, 0.0, 1), now=4.0)
    assert scheduler.samplers[1].rollouts == assigned


def test_the_first_groups_are_shared_among_the_engines_whichever_is_up_first():
    class Roomy(Chaos):
        def random_knobs(self):
            return Knobs(trainers=1, batch_groups=4, max_staleness=4, concurrency=64)

        def random_policy(self):
            return Policy()

    executor = Roomy(random.Random(0), slots=4, group_size=1, max_groups=80)
    coordinator = Coordinator(executor.scheduler, executor.limits, executor, executor)
    coordinator.start()
    for slot in (1, 2, 3):
        coordinator.loaded(slot, 0.0, now=slot)
    assert [load.rollouts for load in executor.scheduler.samplers.values()] == [4, 4, 4]
