"""Corrects the performance model with the step times that were measured, for each layout that has been run.

A layout's pace is its measured step time over the model's. Only the part of it that surely differs from the other
layouts' counts, so noise corrects nothing. A layout that has not been run takes after those within about a
doubling of its knobs.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from controller.knobs import Knobs
from controller.model.fitting import Array
from controller.model.pipeline import Settings
from controller.model.search import settings_of
from controller.observation import Observation
from controller.policy import Policy
from controller.signals.average import Average


class Layout(NamedTuple):
    knobs: Knobs
    slots: int
    pace: Average


class Correction(NamedTuple):
    """Logarithms of factors on the model's step time: the `level` of all layouts, and each one's `excess` over it."""

    layouts: list[Knobs]
    places: Array
    level: float
    excess: Array

    def factor(self, slots: int, settings: Settings) -> Array:
        """Interpolates by inverse distance. The level counts as a layout that is one doubling away."""
        squared_distances = ((_places(slots, settings)[:, None, :] - self.places) ** 2).sum(axis=2)
        weights = 1 / (squared_distances**2 + 1e-12)
        factors: Array = np.exp(self.level + weights @ self.excess / (weights.sum(axis=1) + 1))
        return factors


@dataclass(frozen=True)
class Pace:
    layouts: tuple[Layout, ...] = ()

    def observe(self, observation: Observation, modelled_s: float, policy: Policy) -> "Pace":
        """Add a step whose groups were admitted under the present knobs. `modelled_s` is the model's time for it."""
        if not 0 < modelled_s < math.inf:
            return self
        step = observation.step
        here = observation.knobs, observation.limits.slots
        recent = [each for each in self.layouts if step - each.pace.step <= policy.guards.undo_rest_steps]
        others = [each for each in recent if (each.knobs, each.slots) != here]
        pace = next((each.pace for each in recent if (each.knobs, each.slots) == here), Average())
        batches = observation.loss_groups / observation.knobs.batch_groups  # due groups can make a step larger
        reading = observation.interval_s / batches / modelled_s
        pace = pace.add(pace.clipped(reading), step, policy.estimation.max_age_steps, batches)
        return replace(self, layouts=(*others, Layout(*here, pace)))

    def correction(self) -> Correction | None:
        if not self.layouts:
            return None
        paces = [each.pace for each in self.layouts]
        logs = np.log([pace.mean for pace in paces])
        steps = np.array([pace.effective_samples for pace in paces])
        # Stalls are rare, so a layout's own steps may have had none. Their scatter is therefore taken from all layouts.
        scatter = np.average([pace.variance / pace.mean**2 for pace in paces], weights=steps)
        margins = np.array([pace._replace(variance=scatter * pace.mean**2).relative_margin for pace in paces])
        precisions = 1 / margins**2
        level = np.average(logs, weights=precisions)
        sure_level = float(_sure_part(level, 1 / np.sqrt(precisions.sum())))
        places = np.concatenate([_places(each.slots, settings_of(each.knobs)) for each in self.layouts])
        return Correction([each.knobs for each in self.layouts], places, sure_level, _sure_part(logs - level, margins))


def _sure_part(value: Array, margin: Array) -> Array:
    return np.sign(value) * np.maximum(np.abs(value) - margin, 0)


def _places(slots: int, settings: Settings) -> Array:
    """A row for each of the settings. Doubling a knob, or turning lending on, moves it by 1."""
    samplers = np.maximum(slots - settings.trainers, 0)
    return np.log2(1 + np.column_stack([*settings, samplers]))
