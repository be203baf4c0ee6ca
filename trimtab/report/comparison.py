"""Finds which of several runs first reached a common level. Real and simulated runs are compared separately."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from controller.model.fitting import Array
from trimtab.monitoring.formatting import duration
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
    """The lowest final value among the runs."""
    time_s: dict[str, float]
    """When each run first reached `level`, fastest first. Empty if some run started at or above that level."""

    @property
    def finding(self) -> Finding:
        topic = "Simulated runs" if self.measure == "progress" else "Real runs"
        if not self.time_s:
            return Finding(
                topic, "No run was first to a common level, as the lowest end is not above the highest start."
            )
        (winner, best_s), *others = self.time_s.items()
        rest = [f"{name} took {seconds / best_s:.2f} times as long" for name, seconds in others[:RUNS_NAMED]]
        return Finding(
            topic,
            f"Every run reached {self.measure} {figure(self.level)}. {winner} was first, after {duration(best_s)}; "
            f"{listed(rest)}. These are single runs, so a small difference may be due to the seed.",
        )


def races_of(runs: Sequence[Run]) -> list[Race]:
    """A run whose reward was changed on the way has no one curve, so it doesn't race."""
    progress = [(run, run.column("progress")) for run in runs if run.simulated and run.has("progress")]
    rewards = [(run, curve) for run, curve in reward_curves(runs) if not any(r.changes_the_reward for r in run.resumes)]
    named = (("reward", rewards), ("progress", progress))
    return [_race(measure, curves) for measure, curves in named if len(curves) > 1]


def reward_curves(runs: Sequence[Run]) -> list[tuple[Run, Array]]:
    """The real runs' reward curves, all smoothed alike, since a noisier curve would touch any level sooner."""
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
