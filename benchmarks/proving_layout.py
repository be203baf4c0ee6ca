"""Finds the fastest split, concurrency and lending for a batch and a limit, by simulating only the timing."""

from collections.abc import Iterator, Sequence
from functools import cache
from statistics import fmean

from controller.knobs import Knobs
from trimtab.proving.curve import Point
from trimtab.simulation.baselines import Fixed
from trimtab.simulation.scenario import Phase, ProvingScenario, Scenario

TIMED_GROUPS = 1200
TIMED_STEPS = (12, 60)
NEGLIGIBLE = 1e-6


def timing_scenario(scenario: ProvingScenario, points: Sequence[Point], steps: int) -> Scenario:
    """The scenario without its job, on the mean lengths of these points. Each step makes a progress of 1."""
    workloads = [point.workload for point in points if point.workload]
    mean = {key: fmean(each[key] for each in workloads) for key in workloads[0]}
    environment = scenario.environment
    if environment:
        environment = environment.model_copy(update={key: mean.pop(key) for key in ("turns", "observation_tokens")})
    mean["zero_advantage_share"] = min(mean["zero_advantage_share"], 1 - NEGLIGIBLE)
    phase = Phase(at=0.0, noise_scale_groups=NEGLIGIBLE, ess_decay_per_lag=0.0, **mean)
    changes = {"learner": None, "phase": [phase], "environment": environment, "target_progress": steps - 0.5}
    changes["profile"] = scenario.profile.with_updates(scenario.updates)
    return Scenario(**{name: getattr(scenario, name) for name in Scenario.model_fields} | changes)


def groups_per_s(scenario: ProvingScenario, points: Sequence[Point], knobs: Knobs, steps: int | None = None) -> float:
    fewest, most = TIMED_STEPS
    steps = steps or min(max(TIMED_GROUPS // knobs.batch_groups, fewest), most)
    summary = Fixed(timing_scenario(scenario, points, steps), 0, knobs).run()
    return summary["groups"]["trained"] / summary["wall_s"]


def fastest_layout(scenario: ProvingScenario, points: Sequence[Point], batch: int, limit: int) -> Knobs:
    """It climbs from a plain split, from one that lends, and from colocation, and takes the best of the three."""
    limits = scenario.limits()
    slots = limits.slots

    @cache
    def speed(knobs: Knobs) -> float:
        return groups_per_s(scenario, points, knobs)

    def neighbours(knobs: Knobs) -> Iterator[Knobs]:
        if knobs.trainers < slots:
            for stride in sorted({1, max(1, slots // 8)}):
                yield knobs._replace(trainers=knobs.trainers - stride)
                yield knobs._replace(trainers=min(knobs.trainers + stride, slots - 1))
        yield knobs._replace(concurrency=knobs.concurrency // 2)
        yield knobs._replace(concurrency=knobs.concurrency * 2)

    def climb(knobs: Knobs) -> Knobs:
        while (best := max([knobs, *map(limits.made_workable, neighbours(knobs))], key=speed)) != knobs:
            knobs = best
        return knobs

    concurrency = min(128, limits.max_concurrency)
    starts = [Knobs(trainers, batch, limit, concurrency, lending) for trainers, lending in _families(slots)]
    return max((climb(limits.made_workable(start)) for start in starts), key=speed)


def _families(slots: int) -> list[tuple[int, int]]:
    return [(slots // 2, 0), (slots // 2, 1), (slots, 1)]
