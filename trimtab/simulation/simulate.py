"""Runs one simulation, with the same coordinator and controller as a live run."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from controller.policy import Policy
from controller.state import initial_state
from trimtab.errors import RunError
from trimtab.scheduling.coordinator import Coordinator, Steering
from trimtab.scheduling.scheduler import Scheduler
from trimtab.simulation.cluster import SimulatedCluster
from trimtab.simulation.events import Events
from trimtab.simulation.learner import Learner
from trimtab.simulation.scenario import Scenario
from trimtab.steering.control_loop import ControlLoop, Listener
from trimtab.steering.policy_file import check_policy

NOMINAL_LEARNING_RATE = 1e-6
"""This only fills the records. The simulator uses just the multiple of it that the controller sets."""


def simulate(scenario: Scenario, policy: Policy, seed: int, listeners: Sequence[Listener] = ()) -> dict[str, Any]:
    """Simulate the scenario under a policy, and return the run's summary."""
    limits, learner = scenario.limits(), Learner(scenario, seed)
    check_policy(policy, limits)
    start = policy.enforced(scenario.starting_knobs(), limits)
    profile = scenario.profile.costs() if scenario.controller_has_profile else None
    state = initial_state(policy, scenario.start.batch_groups, start, profile)
    control = ControlLoop(policy, state, NOMINAL_LEARNING_RATE, learner, listeners)
    summary = run_events(scenario, seed, learner, Scheduler(start, scenario.group_size), control)
    return summary | {"bubble_ratio": control.bubble_ratio, "seed": seed}


def run_events(
    scenario: Scenario, seed: int, learner: Learner, scheduler: Scheduler, steering: Steering, free_moves: bool = False
) -> dict[str, Any]:
    events = Events()
    cluster = SimulatedCluster(scenario, seed, events, learner, free_moves)
    coordinator = cluster.coordinator = Coordinator(scheduler, scenario.limits(), cluster, steering)
    coordinator.start()
    if not events.run():
        raise RunError(f"the simulation stalled: step {scheduler.version + 1} waits for {coordinator.waiting_for()}")
    return {
        "status": "finished",
        "simulated": True,
        "steps": scheduler.version,
        "wall_s": events.now,
        "hours": (events.now - learner.overshoot_s) / 3600,
        "role_moves": coordinator.roles.moves,
        "groups": scheduler.ledger.counts(),
        "preemptions": cluster.preemptions,
        "gpus_per_slot": scenario.profile.gpus_per_slot,
        "limits": asdict(scenario.limits()),
    }
