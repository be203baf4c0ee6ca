"""Divides a step into several optimizer updates. This module doesn't import torch, so the driver can use it.

Only a step's first update is measured. The later ones see weights that no sampler has had, and with reuse they see
samples that the weights have been fitted to, whose gain would read too high.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from trainer.batch import Batch, Group, StepResult, has_gradient
from trainer.gain import Gain
from trainer.noise import NoiseEstimate

LATER_MASKED = "masked_after_first_update"


class Updates(NamedTuple):
    minibatches: int = 1
    reuse: int = 1
    """How many times the step goes through its minibatches."""

    @property
    def per_step(self) -> int:
        return self.minibatches * self.reuse

    def of(self, batch: Batch) -> list[Batch]:
        """Return the batch of each update. The groups that have a gradient are shared out evenly, and at random."""
        if self.per_step == 1:
            return [batch]
        groups = random.Random(batch.version).sample(batch.groups, len(batch.groups))
        groups.sort(key=has_gradient, reverse=True)
        count = self._minibatches_of(batch)
        first, *later = [groups[index::count] for index in range(count)] * self.reuse
        return [
            replace(batch, groups=first),
            *(replace(batch, groups=each, measure_noise=False, growth=1.0) for each in later),
        ]

    def summed_up(self, batch: Batch, results: Sequence[StepResult]) -> StepResult:
        """Return the step's result, from that of each update. Its tokens count once, however often they were used."""
        first, *later = results
        if not later:
            return first
        count = self._minibatches_of(batch)
        masked = [each.masked_share for each in later if each.masked_share is not None]
        applied = [each for each in results if each.updated]
        whole = replace(
            first,
            updated=bool(applied),
            grad_norm=(applied or results)[0].grad_norm,
            computed_tokens=sum(each.computed_tokens for each in results[:count]),
            loss_metrics=first.loss_metrics | ({LATER_MASKED: fmean(masked)} if masked else {}),
            refused_updates=sum(each.refused_updates for each in results),
        )
        measured_share = _gradient_share(self.of(batch)[0].groups)
        return _scaled(whole, _gradient_share(batch.groups) / measured_share, count) if measured_share else whole

    def _minibatches_of(self, batch: Batch) -> int:
        return max(1, min(self.minibatches, len(batch.groups)))


def _gradient_share(groups: list[Group]) -> float:
    return sum(map(has_gradient, groups)) / max(1, len(groups))


def _scaled(result: StepResult, share: float, minibatches: int) -> StepResult:
    """Make the first minibatch's readings stand for a batch that has `share` times its share of groups with a gradient.

    The noise scale is compared with the whole batch's size, but each update has only a minibatch to average over. So
    the variance is that many times larger.
    """
    noise = result.noise
    gain = result.gain
    return replace(
        result,
        noise=noise and NoiseEstimate(noise.signal * share**2, noise.variance * share * minibatches),
        gain=gain and Gain(*(value and value * share for value in gain)),  # type: ignore[arg-type]
    )
