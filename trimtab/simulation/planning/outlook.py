"""Applies the performance model to a scenario's true workload and costs."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from controller.knobs import Knob
from controller.model.fitting import Array
from controller.model.goodput import Learning
from controller.model.pipeline import Settings
from controller.model.workload import Workload
from controller.planner import goodput
from controller.signals.estimates import Estimates
from trimtab.simulation.conditions import Conditions, conditions_at
from trimtab.simulation.episodes import typical_episodes
from trimtab.simulation.lognormal import lognormal_lengths
from trimtab.simulation.scenario import Scenario

STRETCHES = 8
MAX_STRETCHES = 24
TYPICAL_DRIFT = 3.0
RATE_SCALE_BOUNDS = (0.25, 4.0)
"""How far fixed settings scale the job's learning rate for their batch size."""


class Stretch(NamedTuple):
    progress: float
    slots: int
    min_trainers: int
    truth: Estimates


def true_estimates(scenario: Scenario, conditions: Conditions) -> Estimates:
    _, costs, phase = conditions
    lengths = lognormal_lengths(
        phase.response_tokens, phase.length_sigma, phase.within_group_sigma, scenario.group_size, scenario.max_tokens
    )
    # The model's ESS curve is a quadratic. Make it tangent to the scenario's power law at a typical drift.
    power = scenario.ess_lag_power
    slope = phase.ess_decay_per_lag * TYPICAL_DRIFT ** (power - 1)
    learning = Learning(
        noise_groups=phase.noise_scale_groups,
        start_batch_groups=scenario.start.batch_groups,
        lag_variance=((2 - power) * slope, (power - 1) * slope / TYPICAL_DRIFT),
        bias_per_lag=phase.bias_per_lag,
        rate_scale_bounds=RATE_SCALE_BOUNDS,
    )
    episodes = typical_episodes(scenario.environment, scenario.group_size) if scenario.environment else None
    work = Workload(scenario.group_size, phase.prompt_tokens, lengths, phase.zero_advantage_share, episodes)
    return scenario.with_extra_work(Estimates(costs, work, learning, noise_known=True))


def stretches_of(scenario: Scenario) -> list[Stretch]:
    """Cuts the run into stretches that are short enough to treat as steady."""
    changes = {phase.at for phase in scenario.phase} | {event.at for event in scenario.event}
    even_parts = STRETCHES if len(scenario.phase) > 1 else 1
    edges = sorted({*changes, *np.linspace(0, 1, even_parts + 1).tolist()})
    if len(edges) > MAX_STRETCHES:  # use an irregular grid, so that an oscillating workload can't line up with it
        edges = sorted({1.0, *(np.arange(MAX_STRETCHES) * 0.618034 % 1).tolist()})
    conditions = [conditions_at(scenario, (start + end) / 2) for start, end in pairwise(edges)]
    parts = zip((np.diff(edges) * scenario.target_progress).tolist(), conditions, strict=True)
    fewest = scenario.profile.min_trainers
    return [Stretch(progress, each.slots, fewest, true_estimates(scenario, each)) for progress, each in parts]


def carried_over(settings: Settings, slots: int, stretch: Stretch) -> Settings:
    """Adapts settings chosen for `slots` to the stretch's cluster. Samplers are lost first, until one is left."""
    most = max(stretch.slots - 1, stretch.min_trainers)
    trainers = np.where(settings.trainers >= slots, stretch.slots, np.minimum(settings.trainers, most))
    return settings._replace(trainers=trainers, lending=np.maximum(settings.lending, trainers == stretch.slots))


def seconds_at(stretches: list[Stretch], slots: int, settings: Settings) -> Array:
    """The predicted duration of the run for each of the fixed `settings`."""
    total = np.zeros(len(settings.trainers))
    for stretch in stretches:
        total += stretch.progress / goodput(stretch.truth, stretch.slots, carried_over(settings, slots, stretch))
    return total


def layouts(scenario: Scenario) -> dict[str, dict[Knob, tuple[int, int]]]:
    """The search space of each family of fixed settings. With too few slots, some families are absent."""
    limits = scenario.limits()
    every = scenario.space()
    together = every | {"trainers": (limits.slots, limits.slots), "lending": (1, 1)}
    families = {"colocated": together, "sync": together | {"max_staleness": (0, 0)}}
    if limits.slots > limits.min_trainers:
        split = every | {"trainers": (limits.min_trainers, limits.slots - 1)}
        families |= {"async": split | {"lending": (0, 0)}, "lending": split | {"lending": (1, 1)}}
    return families  # type: ignore[return-value]
