"""`trimtab plan`: the best fixed settings for a scenario, by the performance model alone."""

from collections import defaultdict
from typing import Any

import numpy as np

from controller.knobs import Knobs
from controller.model.search import Space, search, settings_of
from trimtab.simulation.planning.outlook import Stretch, carried_over, layouts, seconds_at, stretches_of
from trimtab.simulation.scenario import Scenario

Option = dict[str, Any]
"""Fixed settings and their predicted figures, as `describe` gives them."""

BALANCED_WITHIN = 0.1
STALENESS_TOLERANCE = 0.01
SPARE_EPISODES = 2.5
"""The episodes in flight swing around their mean, so the plan allows this multiple of it."""


def best_fixed(stretches: list[Stretch], slots: int, space: Space, start: Knobs | None = None) -> Knobs:
    return search(lambda settings: 1 / seconds_at(stretches, slots, settings), space, start)


def best_in(scenario: Scenario, stretches: list[Stretch], space: Space, start: Knobs | None = None) -> Option:
    """The best settings within these bounds, with the lowest staleness limit that is about as fast."""
    slots = scenario.limits().slots
    knobs = best_fixed(stretches, slots, space, start)
    return describe(scenario, stretches, least_stale(stretches, slots, knobs))


def plan(scenario: Scenario) -> dict[str, Any]:
    stretches = stretches_of(scenario)
    families = layouts(scenario)
    options = {name: best_in(scenario, stretches, space) for name, space in families.items()}
    best = options.get("async", options["colocated"])
    others = []
    if "async" in families:
        start = Knobs(*(best[knob] for knob in Knobs._fields))
        for trainers in _nearby_splits(start.trainers, *families["async"]["trainers"]):
            others.append(best_in(scenario, stretches, families["async"] | {"trainers": (trainers, trainers)}, start))
        best, *others = sorted([best, *others], key=lambda each: each["hours"])
    return {
        "simulated": False,
        "predicted": True,
        "gpus": scenario.gpus,
        "gpus_per_slot": scenario.profile.gpus_per_slot,
        "best": best,
        "runners_up": others,
        "sync": options["sync"],
        "colocated": options["colocated"],
        "lending": options.get("lending"),
        "bottleneck": best["bottleneck"],
        "gain_over_sync": options["sync"]["hours"] / best["hours"],
        "transport": scenario.profile.transport,
        "memory": scenario.memory_use(best["trainers"]),
    }


def describe(scenario: Scenario, stretches: list[Stretch], knobs: Knobs) -> Option:
    """The predicted figures for a whole run with these knobs. Means are taken over its steps."""
    slots = scenario.limits().slots
    settings = settings_of(knobs)
    sums: dict[str, float] = defaultdict(float)
    worst = episodes = waits_s = 0.0
    for stretch in stretches:
        each = stretch.truth.predict(stretch.slots, carried_over(settings, slots, stretch))
        step_s = float(each.step_s[0])
        steps = float(seconds_at([stretch], slots, settings)[0]) / step_s
        in_a_step = {
            "steps": 1,
            "step_s": step_s,
            "trainer_s": each.trainer_s[0],
            "sampler_s": each.sampler_s[0],
            "scoring_s": each.scoring_s[0],
            "environment_s": each.environment_s[0],
            "sync_s": stretch.truth.costs.publish_s,
            "lag": each.lag[0],
            "slot_s": step_s * stretch.slots,
        }
        for name, value in in_a_step.items():
            sums[name] += steps * float(value)
        worst = max(worst, scenario.max_tokens * float(each.token_s[0]) / step_s)  # steps that a response can span
        if played := stretch.truth.work.episodes:
            episodes = max(episodes, played.most * min(1.0, SPARE_EPISODES * float(each.environment_s[0]) / step_s))
            waits_s = float(np.quantile(played.longest_waits_s, 0.5 ** (1 / knobs.batch_groups)))  # a batch's median
            worst = max(worst, waits_s / step_s)
    return {
        **knobs._asdict(),
        "samplers": slots - knobs.trainers,
        "gpus": scenario.gpus,
        "gpus_per_slot": scenario.profile.gpus_per_slot,
        "hours": sums["step_s"] / 3600,
        "gpu_hours": sums["slot_s"] * scenario.profile.gpus_per_slot / 3600,
        "steps": max(1, round(sums["steps"])),
        "step_s": sums["step_s"] / sums["steps"],
        "staleness_mean": sums["lag"] / sums["steps"],
        "worst_lag": worst,
        "bottleneck": _bottleneck(sums, waits_s / max(knobs.max_staleness, 1)),
        **({"episodes": max(scenario.group_size, round(episodes))} if scenario.environment else {}),
    }


def _bottleneck(sums: dict[str, float], wait_a_step_s: float) -> str:
    """What the model predicts will set the pace. A run that took place is judged in `records/bottleneck.py`.

    `wait_a_step_s` is a batch's longest wait for the environment, spread over the steps that it may span.
    """
    trainer_s, sampler_s = sums["trainer_s"], sums["sampler_s"]
    if sums["scoring_s"] > (1 - BALANCED_WITHIN) * sums["step_s"]:
        return "rewards"
    if sums["environment_s"] > (1 - BALANCED_WITHIN) * sums["step_s"]:
        return "environment"
    if wait_a_step_s * sums["steps"] > (1 - BALANCED_WITHIN) * sums["step_s"]:
        return "slow_calls"  # the batch was grown until the roles fill the time that these take
    if max(trainer_s, sampler_s) < (1 - BALANCED_WITHIN) * sums["step_s"]:
        return "slow_calls" if wait_a_step_s * sums["steps"] > sums["step_s"] / 2 else "stragglers"
    if sums["sync_s"] > sums["step_s"] / 3:
        return "weight_sync"
    if min(trainer_s, sampler_s) > (1 - BALANCED_WITHIN) * max(trainer_s, sampler_s):
        return "balanced"
    return "training" if trainer_s > sampler_s else "sampling"


def least_stale(stretches: list[Stretch], slots: int, knobs: Knobs) -> Knobs:
    options = [knobs._replace(max_staleness=limit) for limit in range(knobs.max_staleness + 1)]
    seconds = seconds_at(stretches, slots, settings_of(*options))
    return options[int((seconds <= seconds.min() * (1 + STALENESS_TOLERANCE)).argmax())]


def _nearby_splits(trainers: int, fewest: int, most: int) -> list[int]:
    stride = max(1, round(most / 16))
    nearby = (trainers + offset * stride for offset in (-2, -1, 1, 2))
    return [other for other in nearby if fewest <= other <= most]
