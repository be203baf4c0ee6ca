"""Divides a batch among the trainer's teams. This module doesn't import torch, so the driver can use it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer.batch import Batch, Group, Sample, advantages, has_gradient
from trainer.config import StepConfig
from trainer.gain import advantage_weights
from trainer.noise import random_halves
from trainer.packing import plan_for_teams


class Row(NamedTuple):
    """A sample that has a token in the loss, or such a segment of one."""

    number: int
    """Its place among the samples of its share."""
    advantage: float
    group: int
    gain_weight: float
    episode_tokens: int
    """The tokens in the loss of its whole sample."""


class Part(NamedTuple):
    """The whole batch, or one of the halves whose gradients give the noise estimate."""

    groups: int
    passes: list[list[Row]]
    """Every team has as many, and some may be empty."""


@dataclass(frozen=True)
class Share:
    """All that one team needs for an update, so that no rank has to fetch the whole batch."""

    batch: Batch
    """It has the update's settings, and the team's own samples as its only group."""
    parts: list[Part]
    sequences: int
    loss_tokens: int
    computed_tokens: int
    """These three are of the whole batch."""

    @property
    def groups(self) -> int:
        return sum(part.groups for part in self.parts)

    def sample(self, row: Row) -> Sample:
        return self.batch.groups[0][row.number]


def shares_of(batch: Batch, config: StepConfig, ranks: int, padded: bool) -> list[Share]:
    """Return each team's share. That of a rank is number `rank // config.context_parallel`."""
    groups = batch.groups
    teams = range(-(-ranks // config.context_parallel))
    samples: list[list[Sample]] = [[] for _ in teams]
    parts: list[list[Part]] = [[] for _ in teams]
    taught = list(map(has_gradient, groups))
    budget = batch.micro_batch_tokens or config.micro_batch_tokens
    for indices in _parts_of(batch, config.seed):
        scored = [_rows_of(groups[index], index) for index in indices if taught[index]]
        rows = [pair for group in scored for pair in group]
        lengths = [[len(segment.tokens) for _, segment in group] for group in scored]
        for team, plan in enumerate(plan_for_teams(lengths, ranks, config.context_parallel, budget, padded)):
            passes: list[list[Row]] = [[] for _ in plan]
            for own, members in zip(passes, plan, strict=True):
                for row, segment in map(rows.__getitem__, members):
                    own.append(Row(len(samples[team]), *row[1:]))
                    samples[team].append(segment)
            parts[team].append(Part(len(indices), passes))
    totals = (
        sum(map(len, groups)),
        sum(int(sample.loss_mask.sum()) for group in groups for sample in group),
        sum(len(sample.tokens) for group, counts in zip(groups, taught, strict=True) if counts for sample in group),
    )
    return [Share(replace(batch, groups=[samples[team]]), parts[team], *totals) for team in teams]


def _parts_of(batch: Batch, seed: int) -> list[list[int]]:
    count = len(batch.groups)
    if batch.measure_noise and count >= 2:
        return random_halves(count, seed * 1_000_003 + batch.version)
    return [list(range(count))]


def _rows_of(group: Group, index: int) -> list[tuple[Row, Sample]]:
    """The gain is in units of the task's own reward, whatever the recipe makes of it for the advantages."""
    weights = advantage_weights([sample.reward for sample in group])
    return [
        (Row(0, advantage, index, weight, int(sample.loss_mask.sum())), segment)
        for sample, advantage, weight in zip(group, advantages(group), weights, strict=True)
        for segment in sample.segments()
        if segment.loss_mask.any()
    ]
