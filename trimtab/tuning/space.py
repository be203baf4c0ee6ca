"""The search space: the numbers marked `Tunable` in the policy's schema, as changed by its `[tune]` section."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from optuna import Trial
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from controller.policy import Policy
from trimtab.errors import InputError

Values = dict[str, float]


class Range(NamedTuple):
    low: float
    high: float
    whole: bool

    @property
    def log(self) -> bool:
        return self.low > 0

    @property
    def distribution(self) -> BaseDistribution:
        if self.whole:
            return IntDistribution(int(self.low), int(self.high), self.log)
        return FloatDistribution(self.low, self.high, self.log)

    def suggest(self, trial: Trial, key: str) -> float:
        if self.whole:
            return trial.suggest_int(key, int(self.low), int(self.high), log=self.log)
        return self.nearest(trial.suggest_float(key, self.low, self.high, log=self.log))

    def nearest(self, value: float) -> float:
        """Rounds a value to be readable and clips it to the range, so that the value scored is the value written."""
        value = min(max(round(value) if self.whole else float(f"{value:.3g}"), self.low), self.high)
        return int(value) if self.whole else float(value)

    def position(self, value: float) -> float:
        """Where a value lies in the range, from 0 at the low end to 1 at the high end."""
        low, value, high = (math.log(x) if self.log else x for x in (self.low, self.nearest(value), self.high))
        return (value - low) / (high - low) if high > low else 0.0

    def at(self, position: float) -> float:
        low, high = self.low, self.high
        return self.nearest(low * (high / low) ** position if self.log else low + (high - low) * position)


class Space:
    def __init__(self, base: Policy) -> None:
        self.base = base
        self.ranges: dict[str, Range] = {}
        for key, mark in Policy.numbers().items():
            asked = base.tune.get(key, base.tune.get(key.partition(".")[0], mark and [mark.low, mark.high]))
            if isinstance(asked, list):
                self.ranges[key] = Range(asked[0], asked[1], isinstance(_number(Policy(), key), int))
        if not self.ranges:
            raise InputError("the policy's [tune] section pins every number, which leaves nothing to tune")

    def values(self, policy: Policy) -> Values:
        return {key: _number(policy, key) for key in self.ranges}

    def inside(self, values: Mapping[str, float]) -> Values:
        return {key: each.nearest(values[key]) for key, each in self.ranges.items()}

    def policy(self, values: Mapping[str, float]) -> Policy:
        sections = self.base.model_dump()
        for key in self.ranges:
            section, name = key.split(".")
            sections[section][name] = values[key]
        return Policy.model_validate(sections)

    def outline(self) -> dict[str, Any]:
        """What all trials of a study share: each searched key's range, and every other key's value."""
        outline: dict[str, Any] = {"script": [move.model_dump() for move in self.base.script]}
        for name, section in self.base.model_dump(exclude={"script", "tune", "format_version"}).items():
            outline |= {f"{name}.{key}": value for key, value in section.items()}
        return outline | {key: [each.low, each.high] for key, each in self.ranges.items()}


def _number(policy: Policy, key: str) -> float:
    section, name = key.split(".")
    number: float = getattr(getattr(policy, section), name)
    return number
