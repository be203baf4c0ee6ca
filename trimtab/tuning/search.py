"""The search: trials on shared seeds, a final round among the best, and a check of the winner on held-out seeds."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial

from controller.policy import Policy
from trimtab.errors import RunError
from trimtab.tuning.past_run import PastRun
from trimtab.tuning.policy_scores import Judge, Verdict
from trimtab.tuning.progress import Stage, Stages
from trimtab.tuning.sources import behaviour_of
from trimtab.tuning.space import MAJOR_KEYS, Range, asked_of, rounded
from trimtab.tuning.study import FINISHED, Study
from trimtab.tuning.warm_start import Lessons, lessons_of

TRIALS, FINAL, HELD_OUT = "Trials", "Final", "Held out"
FINAL_SEEDS, HELD_OUT_SEEDS = 100_000, 200_000
"""The first seeds of the final round and of the held-out check. The trials' seeds start at 0."""
LARGE_SEARCH = 40
"""From this many trials on, a search also tries the minor keys, and gets the fuller checks."""
STARTUP_TRIALS = 5
RATE_REACH, KNOB_REACH = 4.0, 2.0
"""A starting value is searched within this factor of the warm start's."""
FINAL_ROUNDS = 3
UNPRUNED_SHARE = 0.5


class Effort(NamedTuple):
    finalists: int
    final_seeds: int
    final_length: float
    """How many times longer than a trial a finalist's real run is. A rate that wins a short run may collapse later."""
    held_out_seeds: int

    @classmethod
    def of(cls, judge: Judge, trials: int) -> "Effort":
        """Sizes the checks to the number of trials that they choose among."""
        if not judge.simulated:
            return cls(min(max(trials // 6, 1), 3), 1, 3, 3)
        if trials >= LARGE_SEARCH:
            return cls(5, 3, 1, 8)
        return cls(2, 2 if trials >= 2 * STARTUP_TRIALS else 0, 1, 8 if judge.learns else 4)

    def stages(self, trials: int, seeds: int) -> dict[str, Stage]:
        return {
            TRIALS: Stage(trials, 1 + UNPRUNED_SHARE * (seeds - 1)),
            FINAL: Stage(self.finalists * self.final_seeds, self.final_length),
            HELD_OUT: Stage(self.held_out_seeds, 2),
        }


class WorkloadPruner(optuna.pruners.MedianPruner):
    """Compares a trial only with those of its own workload, where the study's others may have had more to gain."""

    def __init__(self, study: Study, workload: str) -> None:
        super().__init__(n_startup_trials=3)
        self._part = partial(study.part, workload)

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        return super().prune(self._part(), trial)


class Search:
    def __init__(
        self, study: Study, judge: Judge, seeds: int, workload: str, past_run: Callable[[], PastRun] | None
    ) -> None:
        """`workload` tags this search's trials. Trials with another tag guide the search, but are not ranked.

        Without a `past_run`, the sources are too unlike each other to share starting values.
        """
        self._workload, self._past_run, self._seeds = workload, past_run, range(seeds)
        self._study, self._space, self._judge = study, study.space, judge

    def run(self, trials: int, jobs: int, try_default: bool, stages: Stages) -> None:
        """Adds `trials` trials. The base policy, the default numbers and the warm start go first, if they are new."""
        starts: list[Callable[[], Policy]] = [lambda: self._space.base]
        starts += [self._default_numbers] * try_default + [lambda: self._anchor] * bool(self._past_run)
        added = 0
        for start in starts:
            if added < trials and behaviour_of(policy := start()) not in map(behaviour_of, self._ranked()):
                try:
                    self._add(policy, warm=start is starts[-1] and bool(self._past_run))
                except RunError as error:
                    if start is starts[0]:  # nothing can be compared with a base policy that doesn't run
                        raise
                    stages.say(f"warning: a trial failed: {error}")
                stages.advance(TRIALS)
                added += 1
        if added == trials:
            return
        study, seed = self._study.optuna, 0 if len(self._study.trials()) == added else None
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=STARTUP_TRIALS, seed=seed, multivariate=True, group=True, constant_liar=True
        )
        study.pruner = WorkloadPruner(self._study, self._workload)
        # A real run that shares the machine would look slower than it is.
        objective = partial(self._objective, self._anchor, self._ranges(), jobs == 1 or self._judge.simulated, stages)
        study.optimize(
            objective, trials - added, n_jobs=jobs, catch=RunError, callbacks=[lambda *_: stages.advance(TRIALS)]
        )

    def winner(self, effort: Effort, stages: Stages) -> tuple[Policy, Verdict] | None:
        """The best policy and its held-out verdict, unless no trial both beat the base policy and stayed sound."""
        base, ranked = self._space.base, {behaviour_of(policy): policy for policy in self._ranked()}
        better = list(ranked.values())[: [*ranked, behaviour_of(base)].index(behaviour_of(base))]
        best = self._final(better, effort, stages) if effort.final_seeds else next(iter(better), None)
        if best is None:
            return None
        # Use new seeds each time the study is continued. Otherwise repeated tries would overfit the held-out seeds.
        first = HELD_OUT_SEEDS + max(effort.held_out_seeds, 8) * len(self._study.trials())
        seeds = range(first, first + effort.held_out_seeds)
        return best, self._judge.verdict(best, base, seeds, partial(stages.advance, HELD_OUT))

    def _final(self, candidates: list[Policy], effort: Effort, stages: Stages) -> Policy | None:
        seeds, tick = range(FINAL_SEEDS, FINAL_SEEDS + effort.final_seeds), partial(stages.advance, FINAL)
        for first in range(0, min(len(candidates), FINAL_ROUNDS * effort.finalists), effort.finalists):
            finalists = candidates[first : first + effort.finalists]
            stages.extend(FINAL, (len(finalists) - (0 if first else effort.finalists)) * len(seeds))
            if best := self._judge.best(finalists, seeds, effort.final_length, tick):
                return best
            stages.say("Every finalist collapsed in its longer run.")
        return None

    @cached_property
    def _numbers(self) -> Policy:
        """The base policy, with the numbers of the best trial so far."""
        return self._space.policy(self._space.values((self._ranked() or [self._space.base])[0]))

    @cached_property
    def _run(self) -> PastRun | None:
        return self._past_run() if self._past_run else None

    @cached_property
    def _lessons(self) -> Lessons | None:
        return lessons_of(self._run, self._numbers, checked=self._judge.learns) if self._run else None

    @property
    def _anchor(self) -> Policy:
        """Gives a trial every value that isn't searched."""
        return self._lessons.policy if self._lessons else self._numbers

    def _default_numbers(self) -> Policy:
        """The base policy, with the default of each number that it leaves open to the search."""
        ranges = self._space.judged(self._judge.learns)
        return self._space.policy({key: each.nearest(Policy().get(key)) for key, each in ranges.items()})

    def _ranges(self) -> dict[str, Range]:
        ranges, lessons = self._space.judged(self._judge.learns), self._lessons
        if not lessons:
            return ranges
        start = lessons.policy.start
        ends: dict[str, tuple[float, float]] = {}
        for knob, value in start.knobs.items():
            low, high = lessons.knob_bounds.get(knob, (value, value))
            if low < high and knob != "lending":
                least = 0 if knob == "max_staleness" else math.floor(value / KNOB_REACH)
                ends[f"start.{knob}"] = max(low, least), min(high, math.ceil(max(value, 1) * KNOB_REACH))
        if lessons.sets_rate and start.rate_scale and self._judge.learns:
            ends["start.rate_scale"] = rounded(start.rate_scale / RATE_REACH), rounded(start.rate_scale * RATE_REACH)
        idle = "start.rate_scale" if not self._judge.learns else None
        ends |= {
            key: (asked[0], asked[1])
            for key, asked in self._space.base.tune.items()
            if key.startswith("start.") and asked != "pinned" and key != idle
        }
        return ranges | {key: Range.of(key, *each) for key, each in ends.items()}

    def _ranked(self) -> list[Policy]:
        return [self._study.policy_of(trial) for trial in self._study.ranked(self._workload)]

    def _objective(
        self, anchor: Policy, ranges: dict[str, Range], prunable: bool, stages: Stages, trial: optuna.Trial
    ) -> float:
        if len(self._study.trials_of(self._workload, *FINISHED)) < LARGE_SEARCH:
            major = [key for key in MAJOR_KEYS if self._judge.learns or key != "start.batch_groups"]
            major += [] if self._run else ["planner.bias_per_kl"]  # with no starting values, there is room for it
            ranges = {key: each for key, each in ranges.items() if key in major or asked_of(anchor, key)} or ranges
        values = {key: each.suggest(trial, key) for key, each in ranges.items()}
        policy = anchor.changed(values)
        if anchor.learned and self._run:
            planned = lessons_of(self._run, policy).policy.start  # the best knobs depend on the cost of lag
            policy = policy.changed({f"start.{knob}": getattr(planned, knob) for knob in planned.knobs} | values)
            origin = f"searched: trial {trial.number} of the study {self._study.name}"
            policy = policy.changed({"learned.sources": anchor.learned.sources | dict.fromkeys(values, origin)})
        for key, value in self._notes(policy).items():
            trial.set_user_attr(key, value)

        def report(stage: int, gain: float) -> bool:
            trial.report(gain, stage)
            return prunable and trial.should_prune()

        try:
            return self._judge.score(policy, self._seeds, report, prunable)
        except RunError as error:
            trial.set_user_attr("error", str(error))
            stages.say(f"warning: trial {trial.number} failed: {error}")
            raise

    def _add(self, policy: Policy, warm: bool) -> None:
        """Scores a policy, and only then stores the trial.

        That keeps the base policy as trial 0, even if a process is killed or another runs beside this one.
        Optuna's parameters must lie in their ranges, but the base policy's need not, so `values` records what ran.
        """
        reported: dict[int, float] = {}
        value = self._judge.score(policy, self._seeds, lambda stage, gain: bool(reported.update({stage: gain})), False)
        ranges = self._ranges() if warm else self._space.judged(self._judge.learns)
        ranges = {key: each for key, each in ranges.items() if policy.get(key) is not None}
        trial = optuna.trial.create_trial(
            params={key: each.nearest(policy.get(key)) for key, each in ranges.items()},
            distributions={key: each.distribution for key, each in ranges.items()},
            value=value,
            intermediate_values=reported,
            user_attrs=self._notes(policy),
        )
        self._study.optuna.add_trial(trial)

    def _notes(self, policy: Policy) -> dict[str, Any]:
        return {"values": self._space.values(policy), "policy": policy.model_dump(), "workload": self._workload}
