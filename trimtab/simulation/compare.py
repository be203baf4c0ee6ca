"""`trimtab compare`: tunes each baseline, then simulates the baselines and a policy on the same seed."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, TypeVar

from controller.knobs import Knob, Knobs
from controller.model.search import Space
from controller.policy import Policy
from trimtab.simulation.baselines import Clairvoyant, Fixed, Lean
from trimtab.simulation.cache import cached
from trimtab.simulation.conditions import conditions_at
from trimtab.simulation.outlook import Stretch, layouts, stretches_of
from trimtab.simulation.plan import best_fixed, plan
from trimtab.simulation.scenario import Scenario
from trimtab.simulation.simulate import simulate

T = TypeVar("T")
Say = Callable[[str], None]

SEARCH_SEED = 1_000_003
"""The seed that baselines are tuned on. It is not the scoring seed, so no baseline is chosen for its luck there."""
SEARCH_GROUPS = 30_000
SEARCH_MIN_STEPS = 80
MAX_PASSES = 2
IMPROVEMENT = 0.998


def compare(scenario: Scenario, policy: Policy, seed: int, say: Say = lambda _: None) -> dict[str, Any]:
    own = simulate(scenario, policy, seed)

    def search() -> dict[str, Any]:
        say("Searching for each baseline's best settings. This is done once for a scenario.")
        return _tune(scenario)

    tuned = cached(scenario, "settings", search)
    baselines = cached(scenario, f"seed-{seed}", lambda: _baseline_hours(scenario, tuned, seed))
    return {
        "simulated": True,
        "seed": seed,
        "hours": {"controller": own["hours"], **baselines},
        "role_moves": own["role_moves"],
        "settings": {name: Knobs(*values)._asdict() for name, values in tuned["fixed"].items()},
    }


def _baseline_hours(scenario: Scenario, tuned: dict[str, Any], seed: int) -> dict[str, float]:
    @cache
    def fixed(knobs: Knobs) -> float:
        return _fixed_hours(scenario, knobs, seed)

    hours = {name: fixed(Knobs(*values)) for name, values in tuned["fixed"].items()}
    stays = tuned["clairvoyant_stays_at"]
    return {"clairvoyant": hours[stays] if stays else _clairvoyant_hours(scenario, Lean(*tuned["lean"]), seed), **hours}


def _tune(scenario: Scenario) -> dict[str, Any]:
    scenario = _shortened(scenario)
    slots, stretches, families = scenario.limits().slots, stretches_of(scenario), layouts(scenario)

    @cache
    def hours_of(case: str, knobs: Knobs) -> float:
        return _fixed_hours(at_launch if case == "launch" else scenario, knobs, SEARCH_SEED)

    def best(space: Space, case: str = "whole", also: Iterable[Knobs] = ()) -> Knobs:
        """Finds good fixed knobs with the performance model, then refines them by simulation."""
        parts: list[Stretch] = stretches_of(at_launch) if case == "launch" else stretches
        start = min([best_fixed(parts, slots, space), *also], key=lambda knobs: hours_of(case, knobs))
        return _descend(start, lambda knobs: hours_of(case, knobs), lambda knobs: _neighbours(knobs, space))

    drifts = len(scenario.phase) > 1 or bool(scenario.event)
    at_start = {"phase": [conditions_at(scenario, 0).phase], "event": [each for each in scenario.event if not each.at]}
    at_launch = scenario.model_copy(update=at_start | {"target_progress": scenario.target_progress / 2})
    split = families.get("async", families["colocated"])
    static = best(split)
    fixed = {
        "best_static": static,
        "launch_plan": best(split, "launch") if drifts else static,
        "even_split": scenario.start.model_copy(update={"trainers": None}).knobs(scenario.limits()),
        "sync": best(families["sync"]),
        "colocated": best(families["colocated"]),
        "lending": best(families.get("lending", split), also=[static._replace(lending=1)]),
    }

    @cache
    def leaning(lean: Lean) -> float:
        return _clairvoyant_hours(scenario, lean, SEARCH_SEED)

    start = min((Lean(family=family) for family in ("any", "async", "colocated")), key=leaning)
    # The clairvoyant baseline may also keep fixed knobs. Without drift it can do no better, so skip refining `lean`.
    lean = _descend(start, leaning, Lean.neighbours) if drifts else start
    still = min(("best_static", "lending", "colocated"), key=lambda name: hours_of("whole", fixed[name]))
    stays = still if hours_of("whole", fixed[still]) < leaning(lean) else None
    return {"fixed": fixed, "lean": lean, "clairvoyant_stays_at": stays}


def _shortened(scenario: Scenario) -> Scenario:
    """Shortens a long scenario so that the search is quick. The workload drifts in the same way over fewer steps."""
    best = plan(scenario)["best"]
    share = max(SEARCH_GROUPS / (best["steps"] * best["batch_groups"]), SEARCH_MIN_STEPS / best["steps"])
    return scenario.model_copy(update={"target_progress": min(1.0, share) * scenario.target_progress})


def _descend(start: T, cost: Callable[[T], float], neighbours: Callable[[T], Iterable[Callable[[T], T]]]) -> T:
    """Coordinate descent: repeats each move while it lowers the cost, for up to `MAX_PASSES` rounds of all moves."""
    point = start
    for _ in range(MAX_PASSES):
        before = point
        for move in neighbours(point):
            while cost(move(point)) < IMPROVEMENT * cost(point):
                point = move(point)
        if point == before:
            break
    return point


def _neighbours(knobs: Knobs, space: Space) -> Iterator[Callable[[Knobs], Knobs]]:
    def move(knob: Knob, change: int) -> Callable[[Knobs], Knobs]:
        low, high = space[knob]
        return lambda point: point.changed({knob: min(max(point.get(knob) + change, low), high)})

    fewer_role = min(knobs.trainers, space["trainers"][1] + 1 - knobs.trainers)
    strides: dict[Knob, float] = {
        "trainers": 0.07 * fewer_role,
        "batch_groups": 0.15 * knobs.batch_groups,
        "concurrency": 0.15 * knobs.concurrency,
        "max_staleness": 1,
    }
    for knob, stride in strides.items():
        for sign in (1, -1):
            yield move(knob, sign * max(1, round(stride)))


def _fixed_hours(scenario: Scenario, knobs: Knobs, seed: int) -> float:
    return float(Fixed(scenario, seed, knobs).run()["hours"])


def _clairvoyant_hours(scenario: Scenario, lean: Lean, seed: int) -> float:
    return float(Clairvoyant(scenario, seed, lean).run(free_moves=True)["hours"])
