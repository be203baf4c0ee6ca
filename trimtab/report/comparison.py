"""Which of several runs got furthest soonest. Real and simulated runs are never raced against each other."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from controller.model.fitting import Array
from trimtab.formatting import duration
from trimtab.report.findings import Finding
from trimtab.report.run import Run
from trimtab.report.series import ends, smoothed_reward, window_groups
from trimtab.report.words import figure, listed

RUNS_NAMED = 6


@dataclass(frozen=True)
class Race:
    measure: str
    """`reward`, or for simulated runs `progress`."""
    level: float
    """Where the run that got least far ended."""
    time_s: dict[str, float]
    """When each run first got there, the soonest first. Empty if some run began there, so that there was no race."""

    @property
    def finding(self) -> Finding:
        topic = "Simulated runs" if self.measure == "progress" else "Real runs"
        if not self.time_s:
            return Finding(topic, "No reward is above where every run began and reached by all, so none is fastest.")
        (winner, best_s), *others = self.time_s.items()
        rest = [f"{name} took {seconds / best_s:.2f} times as long" for name, seconds in others[:RUNS_NAMED]]
        return Finding(
            topic,
            f"{winner} was first to {self.measure} {figure(self.level)}, which all reached, after {duration(best_s)}; "
            f"{listed(rest)}. Each is one run, so a small difference may be the seed's.",
        )


def races_of(runs: Sequence[Run]) -> list[Race]:
    progress = [(run, run.column("progress")) for run in runs if run.simulated and run.has("progress")]
    named = (("reward", reward_curves(runs)), ("progress", progress))
    return [_race(measure, curves) for measure, curves in named if len(curves) > 1]


def reward_curves(runs: Sequence[Run]) -> list[tuple[Run, Array]]:
    """All smoothed alike: a noisier curve would touch any level sooner."""
    real = [run for run in runs if not run.simulated and run.has("reward_mean")]
    groups = min(map(window_groups, real), default=0)
    return [(run, smoothed_reward(run, groups)) for run in real]


def _race(measure: str, curves: list[tuple[Run, Array]]) -> Race:
    firsts, lasts = zip(*(ends(curve) or (0.0, 0.0) for _, curve in curves), strict=True)
    level = min(lasts)
    if level <= (max(firsts) if measure == "reward" else 0):
        return Race(measure, level, {})
    times = {run.name: max(float(run.time_s[np.argmax(curve >= level)]), 1e-9) for run, curve in curves}
    return Race(measure, level, dict(sorted(times.items(), key=lambda item: item[1])))
