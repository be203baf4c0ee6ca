"""The search space: the starting values and the numbers marked `Tunable`, as changed by the policy's `[tune]`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from optuna import Trial
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from controller.policy import Policy
from trimtab.errors import InputError

Values = dict[str, float]

MAJOR_KEYS = ("start.rate_scale", "start.batch_groups", "planner.bias_per_lag", "learning_rate.kl_budget")
"""These decide most of a run's speed and can't be computed from one run, so a search begins with them alone."""
UNCHECKED = {"script", "tune", "format_version", "start", "learned", "collapse"}
"""Trials of one study may differ in these sections, whose values belong to a workload or are set by tuning."""


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def rounded_down(value: float) -> float:
    """For a value that may be at a limit, which rounding must not take it past."""
    return rounded(value) if rounded(value) <= value * (1 + 1e-9) else rounded(value * 0.995)


def asked_of(policy: Policy, key: str) -> Any:
    """What the policy's `[tune]` section says of a key: a range, "pinned" or None."""
    return policy.tune.get(key, policy.tune.get(key.partition(".")[0]))


def is_pinned(policy: Policy, key: str) -> bool:
    return bool(asked_of(policy, key) == "pinned")


def start_within(policy: Policy, base: Policy) -> Policy:
    """The policy with its starting values as the base policy's `[tune]` section allows them."""
    values = {}
    for key in (f"start.{name}" for name in type(base.start).model_fields):
        asked = asked_of(base, key)
        if asked == "pinned":
            values[key] = base.get(key)
        elif asked and policy.get(key) is not None:
            values[key] = min(max(policy.get(key), asked[0]), asked[1])
    return policy.changed(values)


class Range(NamedTuple):
    low: float
    high: float
    whole: bool
    log: bool

    @classmethod
    def of(cls, key: str, low: float, high: float) -> "Range":
        """Optuna keeps one scale for a key throughout a study, and a starting limit's range may or may not hold 0."""
        whole = key != "start.rate_scale" if key.startswith("start.") else isinstance(Policy().get(key), int)
        return cls(low, high, whole, low > 0 and key != "start.max_staleness")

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
        value = min(max(round(value) if self.whole else rounded(value), self.low), self.high)
        return int(value) if self.whole else float(value)


class Space:
    """The ranges of the numbers that mean the same on any workload. Those of the starting values come from a run."""

    def __init__(self, base: Policy, stored: Mapping[str, Any] | None = None) -> None:
        """`stored` is the outline of a study that goes on. It keeps its own ranges where the defaults have changed."""
        self.base = base
        self.ranges: dict[str, Range] = {}
        for key, mark in Policy.numbers().items():
            usual = (stored or {}).get(key, mark and [mark.low, mark.high])
            asked = asked_of(base, key) or usual
            if isinstance(asked, list):
                self.ranges[key] = Range.of(key, *asked)
        if not self.ranges and base.tune.get("start") == "pinned":
            raise InputError("the policy's [tune] section pins every number, which leaves nothing to tune")

    def values(self, policy: Policy) -> Values:
        return {key: policy.get(key) for key in self.ranges}

    def policy(self, values: Mapping[str, float]) -> Policy:
        return self.base.changed({key: value for key, value in values.items() if key in self.ranges})

    def judged(self, learns: bool) -> dict[str, Range]:
        """The ranges without those of keys that would have no effect. `learns` says if a model really learns."""
        idle = []
        if not learns:
            idle.append("planner.bias_per_kl")
        if not learns or self.base.learning_rate.mode != "auto":
            idle.append("learning_rate.kl_budget")
        return {key: each for key, each in self.ranges.items() if key not in idle or asked_of(self.base, key)}

    def outline(self) -> dict[str, Any]:
        """What all trials of a study share: each searched key's range, and every other key's value."""
        outline: dict[str, Any] = {"script": [move.model_dump() for move in self.base.script]}
        if self.base.logic:
            outline["logic"] = self.base.logic
        for name, section in self.base.model_dump(exclude={*UNCHECKED, "logic"}).items():
            outline |= {f"{name}.{key}": value for key, value in section.items()}
        return outline | {key: [each.low, each.high] for key, each in self.ranges.items()}
