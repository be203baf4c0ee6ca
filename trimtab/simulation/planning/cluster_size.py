"""Chooses the width of the slots and the size of the cluster, by the performance model."""

from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from trimtab.config.profile import Profile
from trimtab.errors import InputError
from trimtab.simulation.planning.outlook import stretches_of
from trimtab.simulation.planning.plan import Option, best_in, describe, plan
from trimtab.simulation.planning.what_if import what_if
from trimtab.simulation.scenario import Scenario

WORTH_WIDENING = 0.97
"""A wider slot's latencies are assumed, so it is chosen only if it takes at most this share of the time."""
SIZES = 7


class Constraints(NamedTuple):
    budget_gpu_hours: float | None = None
    deadline_hours: float | None = None

    def allow(self, option: Option) -> bool:
        affordable = option["gpu_hours"] <= (self.budget_gpu_hours or np.inf)
        timely = option["hours"] <= (self.deadline_hours or np.inf)
        return affordable and timely


def fitting_trainers(wanted: float, slots: int, profile: Profile) -> int:
    """The nearest count that holds the trainer's state, and that leaves a slot to sample if it can."""
    return max(min(round(wanted), slots - 1), profile.min_trainers)


def variant(scenario: Scenario, width: int, gpus: int | None = None) -> Scenario | None:
    """The scenario with other slots, or None if its GPUs don't make enough of those. Its trainers keep their share."""
    profile = scenario.profile_at(width)
    gpus = gpus or scenario.gpus
    sizes = [gpus, *(event.gpus for event in scenario.event if event.gpus)]
    if any(size % width or size < profile.min_trainers * width for size in sizes):
        return None
    start = scenario.start
    slots = gpus // width
    if start.trainers:
        trainers = fitting_trainers(start.trainers * slots / scenario.limits().slots, slots, profile)
        start = start.model_copy(update={"trainers": None if start.colocated else trainers})
    return scenario.model_copy(update={"profile": profile, "gpus": gpus, "gpus_per_slot": width, "start": start})


def best_option(scenario: Scenario) -> Option:
    """The best fixed settings in any layout."""
    return best_in(scenario, stretches_of(scenario), scenario.space())


def own_option(scenario: Scenario) -> Option:
    return describe(scenario, stretches_of(scenario), scenario.starting_knobs())


def by_width(scenario: Scenario, gpus: int | None = None) -> list[Option]:
    """The best settings at each width, narrowest first, until a wider one gains nothing."""
    options: list[Option] = []
    for width in scenario.widths():
        if other := variant(scenario, width, gpus):
            options.append(best_option(other) | {"latency_assumed": width != scenario.profile.gpus_per_slot})
            if len(options) > 1 and options[-1]["hours"] > options[-2]["hours"]:
                break
    return options


def fastest(options: list[Option]) -> Option:
    quickest = min(option["hours"] for option in options)
    return next(option for option in options if WORTH_WIDENING * option["hours"] <= quickest)


def at_best_width(scenario: Scenario) -> Scenario:
    if len(scenario.widths()) == 1:
        return scenario
    return variant(scenario, fastest(by_width(scenario))["gpus_per_slot"]) or scenario


def whole_plan(scenario: Scenario, constraints: Constraints, keeps_slots: bool) -> dict[str, Any]:
    """The `fastest` option is for all the GPUs, unless only a smaller cluster keeps within the budget.

    With `keeps_slots`, `best` and the other layouts are for the scenario's own slots, so that their knobs can be set in
    it as they are. Otherwise they are for the slots of `fastest`.
    """
    widths = by_width(scenario)
    options = [*widths, *(option for gpus in _smaller_sizes(scenario) for option in by_width(scenario, gpus))]
    allowed = list(filter(constraints.allow, options))
    if not allowed:
        quickest = min(options, key=itemgetter("hours"))
        cheapest = min(options, key=itemgetter("gpu_hours"))
        raise InputError(
            f"no plan on up to {scenario.gpus} GPUs keeps within that. The fastest takes {_cost(quickest)}, and the "
            f"cheapest {_cost(cheapest)}"
        )
    chosen = fastest([option for option in allowed if option in widths] or allowed)
    planned = scenario
    if not keeps_slots:
        planned = variant(scenario, chosen["gpus_per_slot"], chosen["gpus"]) or scenario
    result = plan(planned)
    if not constraints.allow(result["best"]):  # it is the best with separate roles, and only lending keeps within them
        result |= {"best": chosen, "bottleneck": chosen["bottleneck"], "memory": planned.memory_use(chosen["trainers"])}
    return result | {
        "fastest": chosen,
        "widths": widths,
        "sizes": [min(same, key=itemgetter("gpu_hours")) for same in _by_size(options)],
        "cheapest": min(allowed, key=itemgetter("gpu_hours")),
        "yours": own_option(scenario),
        "what_if": what_if(planned),
    }


def _smaller_sizes(scenario: Scenario) -> list[int]:
    """Sizes above a node are whole nodes. A scenario whose events set the size has no others."""
    if any(event.gpus for event in scenario.event):
        return []
    width = scenario.profile.gpus_per_slot
    spread = np.geomspace(scenario.profile.min_trainers * width, scenario.gpus, SIZES).tolist()
    units = (8 if size > 8 and not 8 % width else width for size in spread)
    sizes = {unit * round(size / unit) for size, unit in zip(spread, units, strict=True)}
    return sorted((size for size in sizes if size < scenario.gpus), reverse=True)


def _by_size(options: list[Option]) -> list[list[Option]]:
    by_gpus: dict[int, list[Option]] = {}
    for option in options:
        by_gpus.setdefault(option["gpus"], []).append(option)
    return list(by_gpus.values())


def _cost(option: Option) -> str:
    return f"{option['hours']:.3g} hours and {option['gpu_hours']:.4g} GPU-hours on {option['gpus']}"
