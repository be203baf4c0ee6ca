"""The baselines that the controller is compared with. Unlike the controller, they see the scenario's true values."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from controller.knobs import KNOBS, Knobs
from controller.model.goodput import ideal_rate_scale
from controller.model.pipeline import Settings
from controller.model.search import search, settings_of
from controller.observation import Observation
from controller.planner import goodput
from controller.policy import Policy
from trimtab.scheduling.scheduler import Scheduler
from trimtab.simulation.planning.outlook import RATE_SCALE_BOUNDS, true_estimates
from trimtab.simulation.real_learner import learner_for
from trimtab.simulation.scenario import Scenario
from trimtab.simulation.simulate import run_events

REPLAN_STEPS = 2
EXPLORE_STEPS = 20
REPLAN_GAIN = 1.003
"""The least gain for which `Informed` changes its plan. Even a free role move drains an engine."""


class Correction(NamedTuple):
    """Corrections to the planned knobs: an offset for `max_staleness`, and factors for the other three."""

    trainers: float = 1.0
    batch_groups: float = 1.0
    max_staleness: int = 0
    concurrency: float = 1.0
    family: str = "any"
    """`any`, or the only kind of layout to plan for: `async`, `lending` or `colocated`."""

    def neighbours(self) -> Iterator[Callable[["Correction"], "Correction"]]:
        def move(name: str, change: float) -> Callable[[Correction], Correction]:
            return lambda correction: correction._replace(**{name: round(getattr(correction, name) + change, 2)})

        for name, stride in (("trainers", 0.07), ("batch_groups", 0.15), ("concurrency", 0.15), ("max_staleness", 1)):
            yield from (move(name, stride), move(name, -stride))

    def applied(self, knobs: Knobs, slots: int) -> Knobs:
        trainers = knobs.trainers if knobs.trainers == slots else min(round(knobs.trainers * self.trainers), slots - 1)
        return knobs._replace(
            trainers=trainers,
            batch_groups=round(knobs.batch_groups * self.batch_groups),
            max_staleness=knobs.max_staleness + self.max_staleness,
            concurrency=round(knobs.concurrency * self.concurrency),
        )


class Fixed:
    """A baseline with fixed knobs, whose learning rate is the job's, scaled for its batch and by `rate_factor`."""

    policy = Policy()
    new_slots = None

    def __init__(
        self, scenario: Scenario, seed: int, knobs: Knobs, rate_factor: float = 1.0, episodes: int | None = None
    ) -> None:
        """By default, as many episodes may be in flight as the scenario allows."""
        self.episodes = episodes
        self.knobs = knobs
        self.learner = learner_for(scenario, seed)
        self.min_lend_groups = 0.0
        self._scenario = scenario
        self._seed = seed
        self._rate_factor = rate_factor

    @property
    def learning_rate_scale(self) -> float:
        noise = self.learner.conditions.phase.noise_scale_groups
        low, high = RATE_SCALE_BOUNDS
        scale = ideal_rate_scale(noise, self._scenario.start.batch_groups, float(self.knobs.batch_groups))
        return min(max(scale, low), high) * self._rate_factor

    def run(self, free_moves: bool = False) -> dict[str, Any]:
        scheduler = Scheduler(self.knobs, self._scenario.group_size)
        return run_events(self._scenario, self._seed, self.learner, scheduler, self, free_moves)

    def after_step(self, observation: Observation) -> Knobs | None:
        self.learner.account(observation)
        payback_s = self.policy.guards.payback_factor * self.learner.conditions.costs.lend_s
        self.min_lend_groups = observation.groups_in(payback_s)
        if self.learner.reached:
            return None
        self.knobs = self._next_knobs(observation)
        return self.knobs

    def _next_knobs(self, observation: Observation) -> Knobs:
        colocated = self.knobs.trainers >= self._scenario.limits().slots
        if not colocated:
            return self.knobs
        return self.knobs._replace(trainers=max(self.knobs.trainers, observation.limits.slots))


class Informed(Fixed):
    """A baseline that plans from the true workload, has no guards, and pays nothing for a role move.

    It is no upper bound, as the performance model is not exact. `compare` searches for its best `Correction`.
    """

    def __init__(self, scenario: Scenario, seed: int, correction: Correction) -> None:
        super().__init__(scenario, seed, scenario.starting_knobs())
        self._correction = correction
        self._limits = scenario.limits()
        self._planned_for: object = None
        self._best: Knobs | None = None
        self.knobs = self._plan(explore=True)

    def _next_knobs(self, observation: Observation) -> Knobs:
        resized = observation.limits != self._limits
        self._limits = observation.limits
        due = observation.step % REPLAN_STEPS == 0 and self.learner.conditions != self._planned_for
        if not (resized or due):
            return self.knobs
        return self._plan(explore=resized or observation.step % EXPLORE_STEPS == 0)

    def _plan(self, explore: bool) -> Knobs:
        limits = self._limits
        self._planned_for = self.learner.conditions
        truth = true_estimates(self._scenario, self.learner.conditions)

        def objective(settings: Settings) -> np.ndarray:
            return goodput(truth, limits.slots, settings)

        space = {knob: limits.bounds(knob) for knob in KNOBS}
        if self._correction.family == "colocated":
            space["trainers"] = limits.slots, limits.slots
        elif self._correction.family != "any" and limits.slots > limits.min_trainers:
            space["trainers"] = limits.min_trainers, limits.slots - 1
            space["lending"] = (0, 1) if self._correction.family == "lending" else (0, 0)
        best = search(objective, space, None if explore else self._best)
        if self._best is not None and self._best.trainers <= space["trainers"][1]:
            new, old = objective(settings_of(best, self._best))
            best = best if new > old * REPLAN_GAIN else self._best
        self._best = best
        return limits.made_workable(self._correction.applied(best, limits.slots))
