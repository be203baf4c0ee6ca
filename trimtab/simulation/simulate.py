"""Runs one simulation, with the same coordinator and controller as a live run."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from controller.adaptation import adapted
from controller.episodes import starting_episodes
from controller.knobs import Knobs
from controller.observation import Observation
from controller.policy import Policy
from controller.state import State, initial_state
from trimtab.config.policy_file import check_policy
from trimtab.config.user_code.logic import load_logic
from trimtab.errors import RunError
from trimtab.installs import require_whole_product
from trimtab.scheduling.control_loop import ControlLoop, Listener
from trimtab.scheduling.coordinator import Coordinator, Steering
from trimtab.scheduling.scheduler import Scheduler
from trimtab.simulation.cluster import SimulatedCluster
from trimtab.simulation.episode_cluster import EpisodeCluster
from trimtab.simulation.events import Events
from trimtab.simulation.learner import Learner
from trimtab.simulation.real_learner import learner_for
from trimtab.simulation.scenario import ProvingScenario, Scenario

Evaluated = Callable[[dict[str, Any]], None]
"""Takes each point of a job's held-out curve, as soon as it is measured."""


class SimulatedControlLoop(ControlLoop):
    """A live run rolls back by restarting from a checkpoint. A simulated one asks its learner, and runs on."""

    def __init__(self, policy: Policy, state: State, learner: Learner, listeners: Sequence[Listener]) -> None:
        state = state.pinned_by(policy, learner.learning_rate, at_once=True)
        super().__init__(policy, state, learner.learning_rate, learner, listeners, load_logic)
        self._learner = learner
        learner.keep(0, state)

    def after_step(self, observation: Observation) -> Knobs | None:
        knobs = super().after_step(observation)
        if self.roll_back_to is None:
            self._learner.keep(observation.step, self.state)
            return knobs
        self.state = self._learner.roll_back(self.roll_back_to, self.state)
        return None if self._learner.reached else observation.knobs


def simulate(
    scenario: Scenario,
    policy: Policy,
    seed: int,
    listeners: Sequence[Listener] = (),
    say: Callable[[str], None] = lambda _: None,
    evaluated: Evaluated = lambda _: None,
) -> dict[str, Any]:
    """Simulate the scenario under a policy, and return the run's summary. `say` takes a job's warnings."""
    if isinstance(scenario, ProvingScenario):
        from trimtab.proving.run import prove  # imports torch

        return prove(scenario, policy, seed, listeners, say, evaluated)
    learner = learner_for(scenario, seed)
    policy, start, state = starting_point(scenario, policy)
    control = SimulatedControlLoop(policy, state, learner, listeners)
    summary = run_events(scenario, seed, learner, Scheduler(start, scenario.group_size), control)
    return summary | {"bubble_ratio": control.bubble_ratio, "rollbacks": control.state.rollbacks, "seed": seed}


def check_job(scenario: Scenario) -> list[str]:
    """If the scenario names a job, check that as `trimtab run` would, and return its warnings."""
    if not isinstance(scenario, ProvingScenario):
        return []
    require_whole_product("a scenario that names a job")
    from trimtab.proving.checks import checked_job  # imports torch

    return checked_job(scenario, seed=0).warnings


def starting_point(scenario: Scenario, policy: Policy) -> tuple[Policy, Knobs, State]:
    """The policy as it is adapted to the scenario, and the knobs and the state with which it starts."""
    limits = scenario.limits()
    check_policy(policy, limits)
    policy, _ = adapted(policy, scenario.setting(), limits)
    start = policy.starting_knobs(scenario.starting_knobs(), limits)
    profile = scenario.profile.with_updates(scenario.updates).costs() if scenario.controller_has_profile else None
    state = initial_state(policy, scenario.start.batch_groups, start, profile, warm=True)
    return policy, start, replace(state, episodes=starting_episodes(policy, scenario.start.episodes, start, limits))


def run_events(
    scenario: Scenario, seed: int, learner: Learner, scheduler: Scheduler, steering: Steering, free_moves: bool = False
) -> dict[str, Any]:
    events = Events()
    cluster_class = EpisodeCluster if scenario.environment else SimulatedCluster
    cluster = cluster_class(scenario, seed, events, learner, free_moves)
    coordinator = Coordinator(scheduler, scenario.limits(), cluster, steering)
    cluster.coordinator = coordinator
    coordinator.start()
    if not events.run():
        raise stalled(coordinator)
    return summary_of(scenario, events, cluster, learner)


def stalled(coordinator: Coordinator) -> RunError:
    step = coordinator.scheduler.version + 1
    return RunError(f"the simulation stalled: step {step} waits for {coordinator.waiting_for()}")


def summary_of(scenario: Scenario, events: Events, cluster: SimulatedCluster, learner: Learner) -> dict[str, Any]:
    coordinator = cluster.coordinator
    scheduler = coordinator.scheduler
    return {
        "status": "finished",
        "simulated": True,
        "steps": scheduler.version,
        "wall_s": events.now,
        "hours": (events.now - learner.overshoot_s) / 3600,
        "gpu_hours": cluster.slot_seconds(events.now - learner.overshoot_s) * scenario.profile.gpus_per_slot / 3600,
        "role_moves": coordinator.roles.moves,
        "groups": scheduler.ledger.counts(),
        "preemptions": cluster.preemptions,
        "gpus_per_slot": scenario.profile.gpus_per_slot,
        "limits": asdict(scenario.limits()),
        "setting": scenario.setting().model_dump(),
        **learner.figures(),
    }
