"""Which prompts get their turns, and whether the training reward still describes them all."""

from itertools import pairwise

import numpy as np
import pytest

from trimtab.live.prompts.history import PromptHistory

ROWS = 600


def epoch(history, pass_rates, rng):
    """Return the rows that were trained on, and the rewards that the run counts."""
    trained, rewards = [], []
    for row in rng.permutation(len(pass_rates)).tolist():
        if history.skips(row):
            rewards += history.stand_ins([row])
            continue
        trained.append(row)
        rewards.append(rng.binomial(8, pass_rates[row]) / 8)
        history.add(row, rewards[-1] in (0, 1), rewards[-1])
    return np.array(trained), np.array(rewards)


@pytest.fixture
def settled():
    """A third each of the prompts are too hard, teach, and are solved."""
    history, rng, pass_rates = PromptHistory(0), np.random.default_rng(0), np.tile([0.0, 0.5, 1.0], ROWS // 3)
    epochs = [epoch(history, pass_rates, rng) for _ in range(20)]
    return history, rng, pass_rates, epochs


def test_every_prompt_gets_its_first_turn_and_then_those_that_teach_get_most(settled):
    (first, _), *_, (last, _) = settled[3]
    hard, teaching, solved = np.bincount(last % 3) / (ROWS / 3)
    assert len(first) == ROWS
    assert teaching > 0.97 and 0.02 < hard < 0.12 and 0.02 < solved < 0.12


def test_hard_prompts_that_can_now_be_learnt_are_found_again(settled):
    history, rng, pass_rates, _ = settled
    pass_rates[::3] = 0.5
    shares = [np.mean(np.isin(range(0, ROWS, 3), epoch(history, pass_rates, rng)[0])) for _ in range(41)][::10]
    assert all(earlier < later for earlier, later in pairwise(shares)) and shares[-1] > 0.8


@pytest.mark.parametrize(("kind", "now"), [(0, 1.0), (2, 0.0)], ids=["hard ones are learnt", "solved ones are lost"])
def test_the_reward_follows_a_change_in_prompts_that_are_mostly_skipped(settled, kind, now):
    history, rng, pass_rates, epochs = settled
    assert [rewards.mean() for _, rewards in epochs] == pytest.approx([0.5] * 20, abs=0.03)
    pass_rates[kind::3] = now
    *_, (trained, rewards) = (epoch(history, pass_rates, rng) for _ in range(6))
    assert len(rewards) == ROWS > 2 * len(trained)
    assert rewards.mean() == pytest.approx(pass_rates.mean(), abs=0.1)
