"""The true cluster size, costs and workload at any point of a scenario. The controller never sees them."""

from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from controller.model.costs import Costs
from trimtab.simulation.scenario import Phase, Scenario


class Conditions(NamedTuple):
    slots: int
    costs: Costs
    phase: Phase


def conditions_at(scenario: Scenario, share: float) -> Conditions:
    gpus = scenario.gpus
    profile = scenario.profile.with_updates(scenario.updates)
    decode_slowdown = train_slowdown = 1.0
    for event in (event for event in scenario.event if event.at <= share):
        gpus = event.gpus or gpus
        decode_slowdown = event.decode_slowdown or decode_slowdown
        train_slowdown = event.train_slowdown or train_slowdown
        if event.sync_s is not None:
            profile = profile.model_copy(update={"publish_s": event.sync_s, "load_s": event.sync_s})
    costs = profile.costs().slowed(decode_slowdown, train_slowdown)
    costs = replace(costs, reward_workers=scenario.reward_workers or costs.reward_workers)
    return Conditions(gpus // profile.gpus_per_slot, costs, _phase_at(scenario.phase, share))


def _phase_at(phases: list[Phase], share: float) -> Phase:
    """Interpolates between the two phases around `share`. Two phases with the same `at` make a jump."""
    index = bisect_right([phase.at for phase in phases], share)
    if index == 0:
        return phases[0]
    if index == len(phases):
        return phases[-1]
    earlier, later = phases[index - 1], phases[index]
    part = (share - earlier.at) / (later.at - earlier.at)
    values = {name: value + part * (getattr(later, name) - value) for name, value in vars(earlier).items()}
    return earlier.model_copy(update=values)
