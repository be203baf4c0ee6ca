"""Sweeps a task's fixed settings, on seeds that no score uses.

Real runs search the batch, the limit and the rate, one at a time. The rest of each setting is the layout that is
fastest on the lengths that the leading run has measured. A sweep that is started again replays its stored runs.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, geometric_mean

from benchmarks.proving_layout import fastest_layout, groups_per_s
from benchmarks.proving_runs import Record, Setting, Task, curve_of, reachable_target, rounded_rate, target_of
from controller.knobs import Knobs
from trimtab.proving.curve import Point

SEEDS = (1_000_003, 1_000_004)
PILOT_SEED = 1_000_005
RATE_STEP = math.sqrt(3)
LEADERS = 2
"""How many of the best settings of each kind get the second seed."""
WORTH_A_RUN = 1.05
"""The predicted speed-up for which a leader is run again in another layout."""
HOPELESS_SHARE = 0.25
SURE_ERRORS = 4

Move = Callable[[Setting], Setting | None]
Cost = Callable[[Setting], tuple[float, ...]]


class Sweep:
    def __init__(self, task: Task, most_runs: int) -> None:
        """The search ends after `most_runs` settings. The leaders' further runs come on top."""
        self._task = task
        self._most_runs = most_runs
        self._limits = task.scenario.limits()
        self._runs: dict[Setting, list[Record]] = {}

    def run(self) -> Record:
        """Return the result, which is also stored."""
        task = self._task
        start = task.scenario.starting_knobs()
        batches = self._batch_times(2), self._batch_times(0.5)
        limits = self._limit_times(2), self._limit_times(0.5)
        rates = self._rate_by(2), self._rate_by(-2)
        finer_rates = self._rate_by(1), self._rate_by(-1)

        best = self._setting(start.batch_groups, max(1, self._limits.staleness_ceiling // 2), task.rate)
        self._measure(best)
        for moves in (batches, limits, batches):
            best = self._descend(best, moves, self._slowness)
        for moves in (rates, batches, limits, finer_rates, batches):
            best = self._descend(best, moves, self._slowness)
        for move in (self._rate_by(-1), self._batch_times(2)):
            self._descend(min(self._runs, key=self._lowness), [move], self._lowness)

        for kind in (self._at_the_jobs_rate, lambda: list(self._runs)):
            self._lay_out_again(min(kind(), key=self._slowness))
        self._confirmed(list(self._runs), self._lowness)
        job_rate_reward = self._final(self._confirmed(self._at_the_jobs_rate(), self._slowness))
        swept = self._confirmed(list(self._runs), self._slowness)
        its_target = reachable_target(self._target, self._start, job_rate_reward)
        job_rate = self._confirmed(self._at_the_jobs_rate(), partial(self._slowness_to, its_target))
        final = min((each for each in self._runs if len(self._runs[each]) > 1), key=self._lowness)
        result = {
            "sweep": True,
            "start": self._start,
            "best_reward": self._final(final),
            "job_rate_reward": job_rate_reward,
            "best": {"job-rate": job_rate.stored(), "swept": swept.stored(), "final": final.stored()},
        }
        if not any(result.items() <= latest.items() for latest in task.records(sweep=True)[-1:]):
            task.add(result)
        return result

    # What is known so far.

    @property
    def _start(self) -> float:
        return curve_of(next(iter(self._runs.values()))[0])[0].reward

    @property
    def _target(self) -> float:
        """Once some settings have had two seeds, only they set it, because the best single run is a lucky one."""
        confirmed = [each for each, runs in self._runs.items() if len(runs) > 1]
        return target_of(self._start, max(map(self._final, confirmed or self._runs)))

    def _final(self, setting: Setting) -> float:
        return fmean(curve_of(run)[-1].reward for run in self._runs[setting])

    def _slowness(self, setting: Setting) -> tuple[float, ...]:
        return self._slowness_to(self._target, setting)

    def _slowness_to(self, target: float, setting: Setting) -> tuple[float, ...]:
        return geometric_mean(self._task.hours_to(target, run) for run in self._runs[setting]), -self._final(setting)

    def _lowness(self, setting: Setting) -> tuple[float, ...]:
        return (-self._final(setting),)

    def _at_the_jobs_rate(self) -> list[Setting]:
        return [setting for setting in self._runs if setting.rate == self._task.rate]

    # The search.

    def _descend(self, best: Setting, moves: Sequence[Move], cost: Cost) -> Setting:
        """Follow the first move that helps, for as long as it does."""
        for move in moves:
            start = best
            while (tried := move(best)) and (tried in self._runs or len(self._runs) < self._most_runs):
                self._measure(tried)
                if cost(tried) >= cost(best):
                    break
                best = tried
            if best != start:
                break
        return best

    def _confirmed(self, settings: list[Setting], cost: Cost) -> Setting:
        for setting in sorted(settings, key=cost)[:LEADERS]:
            self._measure(setting, seeds=2)
        return min((each for each in settings if len(self._runs[each]) > 1), key=cost)

    def _lay_out_again(self, setting: Setting) -> None:
        """Its layout was chosen on another run's lengths, and its own may call for another."""
        scenario = self._task.scenario
        knobs = setting.knobs
        points = self._points_to_the_target(setting)
        fastest = fastest_layout(scenario, points, knobs.batch_groups, knobs.max_staleness)
        if groups_per_s(scenario, points, fastest) > WORTH_A_RUN * groups_per_s(scenario, points, knobs):
            self._measure(setting._replace(knobs=fastest))

    def _measure(self, setting: Setting, seeds: int = 1) -> None:
        runs = list(self._runs.get(setting, ()))
        for seed in SEEDS[len(runs) : seeds]:
            runs.append(self._task.fixed_run(setting, seed, give_up=None if runs else self._is_hopeless))
            rewards = " ".join(f"{point.reward:.2f}" for point in curve_of(runs[-1]))
            print(f"{setting}: {rewards} ({runs[-1]['steps']} steps, {runs[-1]['cpu_s']:.0f} s)", file=sys.stderr)
        self._runs[setting] = runs

    def _is_hopeless(self, curve: Sequence[Point]) -> bool:
        """Whether it has collapsed, or is far behind another run with half of its time gone."""
        start = curve[0].reward
        now = curve[-1]
        peak = max(curve, key=lambda point: point.reward)
        lately = max(point.reward for point in curve[-2:])
        if peak.reward - lately > max((1 - HOPELESS_SHARE) * (peak.reward - start), SURE_ERRORS * peak.error):
            return True
        if now.hours < self._task.scenario.learner.max_hours / 2:
            return False
        curves = [curve_of(runs[0]) for runs in self._runs.values()]
        lead = max((each[len(curve) - 1].reward - start for each in curves if len(each) >= len(curve)), default=0.0)
        return lead > 2 * SURE_ERRORS * now.error and now.reward - start < HOPELESS_SHARE * lead

    # The moves.

    def _batch_times(self, factor: float) -> Move:
        def move(setting: Setting) -> Setting | None:
            batch = round(factor * setting.knobs.batch_groups)
            return self._setting(batch, setting.knobs.max_staleness, setting.rate) if batch else None

        return move

    def _limit_times(self, factor: float) -> Move:
        def move(setting: Setting) -> Setting:
            limit = int(factor * (setting.knobs.max_staleness or 0.5))
            return self._setting(setting.knobs.batch_groups, limit, setting.rate)

        return move

    def _rate_by(self, steps: int) -> Move:
        def move(setting: Setting) -> Setting:
            rung = round(math.log(setting.rate / self._task.rate, RATE_STEP)) + steps
            return setting._replace(rate=rounded_rate(self._task.rate * RATE_STEP**rung) if rung else self._task.rate)

        return move

    def _setting(self, batch: int, limit: int, rate: float) -> Setting:
        """A batch and a limit keep the layout that they were first run in."""
        limit = min(limit, self._limits.staleness_ceiling)
        for record in self._task.records(seed=SEEDS[0]):
            knobs = Knobs(**record["knobs"])
            if (knobs.batch_groups, knobs.max_staleness) == (batch, limit):
                return Setting(knobs, rate)
        points = self._points_to_the_target(min(self._runs, key=self._slowness)) if self._runs else self._pilot()
        return Setting(fastest_layout(self._task.scenario, points, batch, limit), rate)

    def _points_to_the_target(self, setting: Setting) -> list[Point]:
        run = self._runs[setting][0]
        hours = self._task.hours_to(self._target, run)
        points = [point for point in curve_of(run) if point.workload]
        return points[: 1 + sum(point.hours < hours for point in points)]

    def _pilot(self) -> list[Point]:
        """A run that lasts only until it has measured some lengths."""
        setting = Setting(self._task.scenario.starting_knobs(), self._task.rate)
        return curve_of(self._task.fixed_run(setting, PILOT_SEED, give_up=lambda curve: bool(curve[-1].workload)))
