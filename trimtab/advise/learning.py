"""Gives the watchdog a log's rewards, entropy and gradient norm, and reports its verdict."""

import math
import re
from collections.abc import Mapping
from functools import cache
from statistics import fmean
from typing import TYPE_CHECKING, Any

from trimtab.advise.fields import LARGEST

if TYPE_CHECKING:
    from controller.decision import Decision

JUDGED_STEPS = 1000
"""The watchdog sees at least this many of the last steps, and fewer than twice as many."""
PLATEAUS = {"stalled": "The run has stalled.", "solved": "The task is solved, so the run has little left to learn."}

Signals = dict[str, float]


class Curves:
    def __init__(self, **patterns: str) -> None:
        """Each argument is a signal of `Controller.step`, with a pattern for the keys whose mean gives it."""
        self._signal_of = cache(
            lambda key: next((name for name in patterns if re.fullmatch(patterns[name], key)), None)
        )
        self._steps: dict[int, Signals] = {}
        self._replay: Replay | None = None

    def signals_in(self, row: Mapping[str, Any]) -> Signals:
        found: dict[str, list[float]] = {}
        for key, value in row.items():
            if (signal := self._signal_of(key)) and type(value) in (int, float) and abs(value) < LARGEST:
                found.setdefault(signal, []).append(value)
        return {name: fmean(values) for name, values in found.items()}

    def add(self, step: int, row: Mapping[str, Any]) -> None:
        self.add_signals(step, self.signals_in(row))

    def add_signals(self, step: int, signals: Signals) -> None:
        if signals:
            self._steps[step] = self._steps.get(step, {}) | signals

    def verdict(self) -> dict[str, Any] | None:
        """It is None if the log has no rewards."""
        steps = sorted(self._steps.items())
        steps = steps[max(0, len(steps) // JUDGED_STEPS - 1) * JUDGED_STEPS :]
        rewards = [signals["rewards"] for _, signals in steps if "rewards" in signals]
        if not rewards:
            return None
        if not self._replay or self._replay.seen != steps[: len(self._replay.seen)]:
            self._replay = Replay()
        decision = self._replay.through(steps)
        few = math.ceil(len(rewards) / 10)
        return {
            "steps": len(rewards),
            "first_reward": fmean(rewards[:few]),
            "last_reward": fmean(rewards[-few:]),
            "alarm": decision.alarm,
            "alarm_cause": decision.alarm_cause,
            "alarm_step": self._replay.alarm_step,
            "plateau": decision.plateau,
        }


class Replay:
    """A controller that moves nothing. Under `--follow` it goes on from the steps that it has seen."""

    def __init__(self) -> None:
        from trimtab.integrations.own_loop.controller import Controller

        self.seen: list[tuple[int, Signals]] = []
        self.alarm_step: int | None = None
        self._controller = Controller("static", knobs={}, fixed={"batch_groups": 1}, quiet=True)
        self._decision: Decision | None = None

    def through(self, steps: list[tuple[int, Signals]]) -> "Decision":
        for step, signals in steps[len(self.seen) :]:
            before = self._decision and self._decision.alarm
            sound = {name: value for name, value in signals.items() if value >= 0 or "reward" in name}
            self._decision = decision = self._controller.step(step_s=1.0, **sound)
            if decision.alarm != before:
                self.alarm_step = step if decision.alarm else None
        self.seen = steps
        assert self._decision
        return self._decision


def in_words(verdict: Mapping[str, Any]) -> str:
    trend = "Over {steps} steps the reward went from {first_reward:.3g} to {last_reward:.3g}.".format_map(verdict)
    if verdict["alarm"]:
        return "{} The watchdog raised a {alarm} at step {alarm_step}: {alarm_cause}.".format(trend, **verdict)
    return f"{trend} {PLATEAUS.get(verdict['plateau'], 'The watchdog has no alarm.')}"
