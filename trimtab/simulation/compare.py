"""`trimtab compare`: tunes each baseline, then simulates the baselines and a policy on the same seed."""

from collections.abc import Callable
from typing import Any

from controller.knobs import Knobs
from controller.policy import Policy
from trimtab.simulation.baseline_search import (
    Choice,
    at_launch,
    best_choice,
    best_correction,
    fixed_hours,
    informed_hours,
    shortened,
)
from trimtab.simulation.baselines import Correction
from trimtab.simulation.cache import cached
from trimtab.simulation.planning.outlook import layouts
from trimtab.simulation.processes import Submit, local_pool
from trimtab.simulation.scenario import Scenario
from trimtab.simulation.simulate import simulate

Say = Callable[[str], None]


def compare(scenario: Scenario, policy: Policy, seed: int, say: Say = lambda _: None, jobs: int = 1) -> dict[str, Any]:
    """With more than one of `jobs`, the simulations run in that many new processes."""
    with local_pool(jobs, in_process=jobs == 1) as submit:
        running = submit(simulate, scenario, policy, seed)

        def search() -> dict[str, Any]:
            say("Searching for each baseline's best settings. This is done once for a scenario.")
            return _tune(scenario, submit)

        tuned = cached(scenario, "settings", search)
        choices = {name: Choice(Knobs(*knobs), *rest) for name, (knobs, *rest) in tuned["fixed"].items()}
        baselines = cached(scenario, f"seed-{seed}", lambda: _hours(scenario, choices, tuned, seed, submit))
        own = running.result()
    return {
        "simulated": True,
        "real_learner": bool(scenario.learner),
        "seed": seed,
        "hours": {"controller": own["hours"], **baselines},
        "gpus_per_slot": scenario.profile.gpus_per_slot,
        "gpu_hours": own["gpu_hours"],
        "role_moves": own["role_moves"],
        "settings": {name: _settings(choice) for name, choice in choices.items()},
        "rate_factors": {name: choice.rate_factor for name, choice in choices.items()},
    }


def _settings(choice: Choice) -> dict[str, int]:
    return choice.knobs._asdict() | ({"episodes": choice.episodes} if choice.episodes else {})


def _hours(
    scenario: Scenario, choices: dict[str, Choice], tuned: dict[str, Any], seed: int, submit: Submit
) -> dict[str, float]:
    replanning = (
        submit(informed_hours, scenario, Correction(*tuned["correction"]), seed) if tuned["correction"] else None
    )
    runs = {choice: submit(fixed_hours, scenario, choice, seed) for choice in set(choices.values())}
    hours = {name: runs[choice].result() for name, choice in choices.items()}
    if scenario.learner:
        return hours
    informed = replanning.result() if replanning else hours[tuned["informed_stays_at"]]
    return hours | {"informed": informed}


def _tune(scenario: Scenario, submit: Submit) -> dict[str, Any]:
    """A real learner's searches are slow, so it gets only the baselines that test the controller's choices."""
    families = layouts(scenario)
    short = shortened(scenario)
    split = "async" if "async" in families else "colocated"
    drifts = len(scenario.phase) > 1 or bool(scenario.event)
    even = Choice(scenario.start.model_copy(update={"trainers": None}).knobs(scenario.limits()))
    runs = {"best_static": submit(best_choice, short, split)}

    def fixed() -> dict[str, Choice]:
        return {name: run.result()[0] for name, run in runs.items()} | {"even_split": even}

    if not scenario.learner:
        replanning = submit(best_correction, short, drifts)  # without drift it can do no better than fixed knobs
        runs["launch_plan"] = submit(best_choice, at_launch(short), split) if drifts else runs["best_static"]
        runs |= {family: submit(best_choice, short, family) for family in ("sync", "colocated")}
    static, _ = runs["best_static"].result()
    runs["best_swept"] = submit(best_choice, short, split, [static], True)
    if scenario.learner:
        return {"fixed": fixed(), "correction": None}
    lending = Choice(static.knobs._replace(lending=1))
    runs["lending"] = submit(best_choice, short, "lending" if "lending" in families else split, [lending])
    fixed_hours_of = {name: runs[name].result()[1] for name in ("best_static", "lending", "colocated")}
    fastest_fixed = min(fixed_hours_of, key=fixed_hours_of.__getitem__)
    correction, hours = replanning.result()
    return {
        "fixed": fixed(),
        "correction": correction if hours <= fixed_hours_of[fastest_fixed] else None,
        "informed_stays_at": fastest_fixed,
    }
