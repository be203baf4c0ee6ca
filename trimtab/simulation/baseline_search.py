"""Finds each baseline's best settings. The performance model proposes them, and a search by simulation refines them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from statistics import geometric_mean
from typing import NamedTuple, TypeVar

from controller.knobs import Knob, Knobs
from controller.model.search import Space, settings_of
from trimtab.simulation.baselines import Correction, Fixed, Informed
from trimtab.simulation.conditions import conditions_at
from trimtab.simulation.planning.outlook import layouts, seconds_at, stretches_of
from trimtab.simulation.planning.plan import best_fixed, plan
from trimtab.simulation.scenario import Scenario

T = TypeVar("T")

SEARCH_SEED = 1_000_003
"""Baselines are tuned on seeds from this one on, which are never scored. So none is chosen for its luck."""
REAL_LEARNER_SEEDS = 3
"""A real learner's time varies so much between seeds that one would mislead the search."""
SEARCH_GROUPS = 30_000
SEARCH_MIN_STEPS = 80
MAX_PASSES = 2
IMPROVEMENT = 0.998
HOPELESS = 1.03
"""Under the formula, a move isn't simulated if the performance model predicts that it takes this much longer."""
ABANDONED = 2.0
"""A real learner's run is ended once it has taken this multiple of the best time so far."""
SWEPT_CEILING = 32


class Choice(NamedTuple):
    knobs: Knobs
    rate_factor: float = 1.0
    """A factor on the learning rate, beyond the scaling that the batch size calls for."""
    episodes: int | None = None


def fixed_hours(scenario: Scenario, choice: Choice, seed: int) -> float:
    ceiling = max(scenario.staleness_ceiling, choice.knobs.max_staleness)
    scenario = scenario.model_copy(update={"staleness_ceiling": ceiling})
    return float(Fixed(scenario, seed, *choice).run()["hours"])


def informed_hours(scenario: Scenario, correction: Correction, seed: int) -> float:
    return float(Informed(scenario, seed, correction).run(free_moves=True)["hours"])


def shortened(scenario: Scenario) -> Scenario:
    """Shortens a long scenario so that the search is quick. The workload drifts in the same way over fewer steps."""
    best = plan(scenario)["best"]
    share = max(SEARCH_GROUPS / (best["steps"] * best["batch_groups"]), SEARCH_MIN_STEPS / best["steps"])
    return scenario.model_copy(update={"target_progress": min(1.0, share) * scenario.target_progress})


def at_launch(scenario: Scenario) -> Scenario:
    """The scenario as it would be if nothing changed after its start."""
    steady = {
        "phase": [conditions_at(scenario, 0).phase],
        "event": [each for each in scenario.event if not each.at],
        "target_progress": scenario.target_progress / 2,
    }
    return scenario.model_copy(update=steady)


def best_choice(
    scenario: Scenario, family: str, also: Iterable[Choice] = (), swept: bool = False
) -> tuple[Choice, float]:
    """The best fixed settings in a family of `layouts`, and their hours. `swept` frees the rate and the ceiling."""
    if swept:
        scenario = scenario.model_copy(update={"staleness_ceiling": max(scenario.staleness_ceiling, SWEPT_CEILING)})
    space = layouts(scenario)[family]
    stretches = stretches_of(scenario)
    slots = scenario.limits().slots
    tried: dict[Choice, float] = {}

    def hours(choice: Choice) -> float:
        if choice not in tried:
            tried[choice] = _mean_hours(scenario, choice, min(tried.values(), default=None))
        return tried[choice]

    def promising(now: Choice, other: Choice) -> bool:
        before, after = seconds_at(stretches, slots, settings_of(now.knobs, other.knobs))
        return bool(scenario.learner or after < HOPELESS * before)

    start = min([*also, Choice(best_fixed(stretches, slots, space))], key=hours)
    coarse = bool(scenario.learner)
    best = _descend(start, hours, lambda choice: _moves(choice.knobs, space, coarse, swept), promising)
    if scenario.environment:
        best = _with_best_episodes(best, hours, scenario.group_size, scenario.environment.max_episodes)
    return best, hours(best)


def _with_best_episodes(choice: Choice, hours: Callable[[Choice], float], fewest: int, most: int) -> Choice:
    """Lower the episodes in flight from the most that are allowed, until that clearly costs time."""
    tried = [choice._replace(episodes=most)]
    while hours(tried[-1]) < HOPELESS * hours(choice):
        fewer = round(most * 0.7 ** len(tried))
        if fewer < fewest:
            break
        tried.append(choice._replace(episodes=fewer))
    return min([*tried, choice], key=hours)


def best_correction(scenario: Scenario, refine: bool) -> tuple[Correction, float]:
    """The corrections with which the informed baseline is fastest, and its hours."""

    @cache
    def hours(correction: Correction) -> float:
        return informed_hours(scenario, correction, SEARCH_SEED)

    start = min((Correction(family=family) for family in ("any", "async", "colocated")), key=hours)
    correction = _descend(start, hours, Correction.neighbours, lambda *_: True) if refine else start
    return correction, hours(correction)


def _mean_hours(scenario: Scenario, choice: Choice, to_beat: float | None) -> float:
    learner = scenario.learner
    if not learner:
        return fixed_hours(scenario, choice, SEARCH_SEED)
    most = min(learner.max_hours, ABANDONED * (to_beat or learner.max_hours))
    scenario = scenario.model_copy(update={"learner": learner.model_copy(update={"max_hours": most})})
    hours = [fixed_hours(scenario, choice, SEARCH_SEED + index) for index in range(REAL_LEARNER_SEEDS)]
    return geometric_mean(learner.max_hours if each > 0.999 * most else each for each in hours)


def _descend(
    start: T,
    cost: Callable[[T], float],
    moves: Callable[[T], Iterable[Callable[[T], T]]],
    promising: Callable[[T, T], bool],
) -> T:
    """Coordinate descent: repeats each move while it lowers the cost, for up to `MAX_PASSES` rounds of all moves."""
    point = start
    for _ in range(MAX_PASSES):
        before = point
        for move in moves(point):
            while promising(point, move(point)) and cost(move(point)) < IMPROVEMENT * cost(point):
                point = move(point)
        if point == before:
            break
    return point


def _moves(knobs: Knobs, space: Space, coarse: bool, swept: bool) -> Iterator[Callable[[Choice], Choice]]:
    """A real learner's moves are `coarse`, because its seeds would hide the effect of small ones."""

    def turn(knob: Knob, change: int) -> Callable[[Choice], Choice]:
        low, high = space[knob]

        def turned(choice: Choice) -> Choice:
            value = min(max(choice.knobs.get(knob) + change, low), high)
            return choice._replace(knobs=choice.knobs.changed({knob: value}))

        return turned

    def scale_rate(factor: float) -> Callable[[Choice], Choice]:
        return lambda choice: choice._replace(rate_factor=round(choice.rate_factor * factor, 3))

    share = 0.35 if coarse else 0.15
    if swept:
        yield from (scale_rate(1 + share), scale_rate(1 / (1 + share)))
    strides: dict[Knob, float] = {
        "trainers": 0.07 * min(knobs.trainers, space["trainers"][1] + 1 - knobs.trainers),
        "batch_groups": share * knobs.batch_groups,
        "concurrency": share * knobs.concurrency,
        "max_staleness": share * knobs.max_staleness if coarse or swept else 1,
    }
    for knob, stride in strides.items():
        yield from (turn(knob, sign * max(1, round(stride))) for sign in (1, -1))
