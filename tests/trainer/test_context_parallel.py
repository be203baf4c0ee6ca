"""Teams of real ranks, over gloo, against one rank."""

from dataclasses import replace

import numpy as np
import pytest

from tests.trainer.test_rank import RATE, assert_same_update, make_groups, plain_training
from trainer.batch import Batch, Sample
from trainer.config import Lora, LossConfig, StepConfig
from trainer.shares import shares_of


def in_teams(config, size, **step):
    return replace(config, step=replace(config.step, context_parallel=size, **{"micro_batch_tokens": 16} | step))


def figures(result):
    weights = [value for sums in result.token_weights.values() for value in sums]
    return [result.grad_norm, result.computed_tokens, result.sequence_ess, *result.noise, *result.gain[:2], *weights]


@pytest.mark.parametrize(("team", "sizes"), [(2, (2, 4, 3)), (4, (4, 5, 4))], ids=str)
def test_teams_make_one_ranks_update_across_resizes_and_with_a_rank_left_over(ranks, config, team, sizes):
    """The model has 4 heads and 2 KV heads, so a team of four has to repeat the latter."""
    one_token = [
        Sample(np.array([3, 4 + n], np.int32), np.float32([-4]), np.int32([0]), np.ones(1, bool), n) for n in (0, 1)
    ]
    batches = [make_groups(0, 5), [one_token], make_groups(2, 4, skipped=(0, 3))]
    ranks.start(replace(in_teams(config, team), activation_checkpointing=True), sizes[0])
    norms = []
    for version, (size, groups) in enumerate(zip(sizes, batches, strict=True)):
        if size != ranks.size:
            ranks.resize(size)
        norms.append(ranks.step(Batch(groups, version, RATE)).grad_norm)
    expected, expected_norms = plain_training(batches)
    assert norms == pytest.approx(expected_norms, rel=1e-3)
    assert_same_update(ranks.weights(), expected)


@pytest.mark.parametrize(
    ("loss", "lora"),
    [
        (LossConfig(function="clip", ratio="sequence_mean", aggregation="sequences", kl_coef=0.1), None),
        (LossConfig(function="cispo", kl_coef=0.1), Lora(4, 8)),
    ],
)
def test_every_reading_is_one_ranks_under_a_loss_that_needs_whole_responses(ranks, config, loss, lora):
    batches = [Batch(make_groups(seed, 4, drift=0.03), 2, RATE) for seed in range(2)]
    readings = []
    for team, size in ((1, 1), (2, 4)):
        ranks.start(replace(in_teams(config, team, loss=loss), lora=lora), size)
        start = ranks.call("mark_start", batches[0])
        results = list(map(ranks.step, batches))
        readings.append([*figures(results[0]), *figures(results[1]), *results[1].loss_metrics.values()])
        readings[-1].append(ranks.call("kl_from", start))
    assert readings[1] == pytest.approx(readings[0], rel=5e-3)


def test_a_share_has_only_its_own_samples_and_a_pass_has_the_budget_of_its_whole_team():
    groups = make_groups(0, 12, skipped=(5,))
    config = StepConfig(micro_batch_tokens=20, context_parallel=2)
    *teams, left_over = shares_of(Batch(groups, 0, RATE), config, ranks=5, padded=False)
    held = [id(sample) for share in teams for sample in share.batch.groups[0]]
    assert sorted(held) == sorted(id(sample) for group in groups[:5] + groups[6:] for sample in group)
    sizes = [sum(len(teams[0].sample(row).tokens) for row in rows) for part in teams[0].parts for rows in part.passes]
    assert 20 < max(sizes) <= 40
    assert left_over.batch.groups == [[]]
    assert [len(part.passes) for part in left_over.parts] == [len(part.passes) for part in teams[0].parts]
