"""Runs a scenario that names a job, under a policy or with fixed settings, and returns the run's summary."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from controller.knobs import Knobs
from controller.policy import Policy
from trimtab.data.text import read_text
from trimtab.errors import InputError
from trimtab.heavy_imports import heavy_imports
from trimtab.proving.checks import checked_job, inputs_of
from trimtab.proving.curve import Point, hours_to
from trimtab.proving.user_code import UserCode
from trimtab.scheduling.control_loop import Listener
from trimtab.scheduling.coordinator import Coordinator
from trimtab.scheduling.ledger import Ledger
from trimtab.scheduling.scheduler import Scheduler
from trimtab.simulation.events import Events
from trimtab.simulation.learner import RECOVERY_S
from trimtab.simulation.scenario import ProvingScenario
from trimtab.simulation.simulate import Evaluated, stalled, starting_point, summary_of

with heavy_imports():
    from trimtab.proving.cluster import ProvingCluster
    from trimtab.proving.learner import JobLearner
    from trimtab.proving.model import Model
    from trimtab.proving.perplexity import perplexity
    from trimtab.proving.steering import Controlled, Fixed

Summary = dict[str, Any]
GiveUp = Callable[[Sequence[Point]], bool]
"""Takes the held-out curve so far, and says whether to end the run there."""

_first_perplexities: dict[tuple[str, str | None], float] = {}


def prove(
    scenario: ProvingScenario,
    policy: Policy,
    seed: int,
    listeners: Sequence[Listener] = (),
    say: Callable[[str], None] = lambda _: None,
    evaluated: Evaluated = lambda _: None,
) -> Summary:
    policy, knobs, state = starting_point(scenario, policy)
    with ExitStack() as stack:
        run = Run(scenario, seed, stack, say, evaluated=evaluated)
        state = state.limited_to(run.checked.job.train.max_rate_scale)
        control = Controlled(policy, knobs, state, run.learner, listeners)
        run.attempt(knobs, control)
        while control.roll_back_to is not None:
            run.attempt(control.roll_back(), control)
        return run.summary() | {"bubble_ratio": control.bubble_ratio, "rollbacks": control.state.rollbacks}


def prove_fixed(scenario: ProvingScenario, knobs: Knobs, seed: int, give_up: GiveUp | None = None) -> Summary:
    """Run without a controller, at the scenario's learning rate whatever the batch size."""
    with ExitStack() as stack:
        run = Run(scenario, seed, stack, lambda _: None, give_up)
        run.attempt(knobs, Fixed(knobs, run.learner))
        return run.summary() | {"rollbacks": 0}


class Run:
    def __init__(
        self,
        scenario: ProvingScenario,
        seed: int,
        stack: ExitStack,
        say: Callable[[str], None],
        give_up: GiveUp | None = None,
        evaluated: Evaluated = lambda _: None,
    ) -> None:
        gc.collect()  # the last run's model is held by reference cycles
        self.checked = checked = checked_job(scenario, seed)
        code = stack.enter_context(UserCode(checked))
        self.learner = JobLearner(scenario, seed, checked, Model(checked, stack), code, say)
        self._scenario = scenario
        self._settings = scenario.learner
        self._seed = seed
        self._give_up = give_up
        self._evaluated = evaluated
        self._curve = self.learner.scoreboard.points
        self._cluster: ProvingCluster | None = None
        self._events = Events()
        self._text = read_text(Path(scenario.learner.text)) if scenario.learner.text else None
        self._start_key = inputs_of(checked.job), self._text
        if self._text is not None and self._start_key not in _first_perplexities:
            _first_perplexities[self._start_key] = self._perplexity(self._text)
        start = self._add_point().reward
        target = self._settings.target_reward
        if target is not None and start >= target:
            raise InputError(f"learner.target_reward is {target:g}, but the held-out reward starts at {start:.3f}")

    def attempt(self, knobs: Knobs, steering: Controlled | Fixed) -> None:
        """Run until the end or a rollback. As in a live run, an attempt after the first has no groups under way."""
        scenario = self._scenario
        start_s = self._events.now + RECOVERY_S if self._cluster else 0.0
        events = self._events = Events(collects_garbage=True)
        scheduler = Scheduler(knobs, scenario.group_size)
        cluster = ProvingCluster(scenario, self._seed, events, self.learner)
        coordinator = cluster.coordinator = Coordinator(scheduler, scenario.limits(), cluster, steering)
        if self._cluster:
            earlier = self._cluster.coordinator
            scheduler.version = earlier.scheduler.version
            scheduler.ledger = Ledger(earlier.scheduler.ledger.closed)
            coordinator.roles.moves = earlier.roles.moves
            self.learner.restart(earlier.scheduler.ledger.outstanding)
        self._cluster = cluster
        events.at(start_s, coordinator.start, start_s)
        self._plan_evaluation()
        events.run()

    def summary(self) -> Summary:
        """`hours` is the time to the target, or `max_hours` if there is none or the run has missed it."""
        assert self._cluster
        target = self._settings.target_reward
        hours = None if target is None else hours_to(target, self._curve)
        self.learner.overshoot_s = self._events.now - 3600 * hours if hours else 0.0
        self._cluster.coordinator.scheduler.ledger.passed_over = self.learner.passed_over
        summary = summary_of(self._scenario, self._events, self._cluster, self.learner) | {
            "seed": self._seed,
            "updates": self.learner.scoreboard.updates,
            "held_out_reward": self._curve[-1].reward,
            "reached_target": None if target is None else hours is not None,
            "held_out": list(map(asdict, self._curve)),
        }
        if self._text is not None:
            summary["perplexity"] = {"start": _first_perplexities[self._start_key], "end": self._perplexity(self._text)}
        return summary

    def _plan_evaluation(self) -> None:
        share = len(self._curve) / self._settings.evaluations
        self._events.at(3600 * self._settings.max_hours * share, self._evaluate)

    def _evaluate(self, _: object) -> None:
        assert self._cluster
        if not self._events.queue:
            raise stalled(self._cluster.coordinator)
        point = self._add_point()
        target = self._settings.target_reward
        on_target = target is not None and point.reward >= target
        hopeless = self._give_up is not None and self._give_up(self._curve)
        if on_target or hopeless or len(self._curve) > self._settings.evaluations:
            self._events.stop()
        else:
            self._plan_evaluation()

    def _add_point(self) -> Point:
        point = self.learner.scoreboard.evaluate(self._events.now)
        self._evaluated(asdict(point))
        return point

    def _perplexity(self, text: str) -> float:
        return perplexity(self.learner.model.engine.model, self.checked.model.tokenizer, text)
