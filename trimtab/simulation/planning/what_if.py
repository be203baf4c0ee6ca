"""Shows what a plan's answer depends on, by planning again under other assumptions."""

from controller.model.search import Space
from trimtab.simulation.planning.outlook import layouts, stretches_of
from trimtab.simulation.planning.plan import Option, best_in
from trimtab.simulation.scenario import Scenario

LENGTHS = {"responses are half as long": 0.5, "responses are twice as long": 2.0}


def what_if(scenario: Scenario) -> list[Option]:
    """The best settings with separate roles under each assumption, which is in words under `if`."""
    families = layouts(scenario)
    space = families.get("async", families["colocated"])
    options = []
    for words, factor in LENGTHS.items():
        phases = [each.model_copy(update={"response_tokens": factor * each.response_tokens}) for each in scenario.phase]
        other = scenario.model_copy(update={"phase": phases})
        options.append({"if": words} | best_in(other, stretches_of(other), space))
    stretches = stretches_of(scenario)
    own = scenario.staleness_ceiling
    for ceiling in sorted({own // 4, max(2 * own, 2)} - {own}):
        limited: Space = {**space, "max_staleness": (0, ceiling)}
        options.append({"if": f"the staleness ceiling is {ceiling}"} | best_in(scenario, stretches, limited))
    return options
