"""The search: trials on shared seeds, a final round among the best, and a check of the winner on held-out seeds."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple

import optuna
from optuna.trial import FrozenTrial

from controller.policy import Policy
from trimtab.errors import RunError
from trimtab.tuning.past_run import PastRun
from trimtab.tuning.policy_scores import HeldOutGain, Scorer
from trimtab.tuning.progress import Stage, Stages
from trimtab.tuning.sources import behaviour_of
from trimtab.tuning.space import MAJOR_KEYS, Range, asked_of, rounded
from trimtab.tuning.study import FINISHED, Study
from trimtab.tuning.warm_start import WarmStart, warm_start_of

TRIALS, FINAL, HELD_OUT = "Trials", "Final", "Held out"
"""The titles of the stages."""
FINAL_SEEDS = 100_000
HELD_OUT_SEEDS = 200_000
"""The first seeds of the final round and of the held-out check. The trials' seeds start at 0."""
LARGE_SEARCH = 40
"""From this many trials on, a search also tries the minor keys, and gets the fuller checks."""
STARTUP_TRIALS = 5
RATE_REACH = 4.0
KNOB_REACH = 2.0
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
    def of(cls, scorer: Scorer, trials: int) -> "Effort":
        """Sizes the checks to the number of trials that they choose among."""
        if not scorer.simulated:
            return cls(finalists=min(max(trials // 6, 1), 3), final_seeds=1, final_length=3, held_out_seeds=3)
        if trials >= LARGE_SEARCH:
            return cls(finalists=5, final_seeds=3, final_length=1, held_out_seeds=8)
        final_seeds = 2 if trials >= 2 * STARTUP_TRIALS else 0
        return cls(finalists=2, final_seeds=final_seeds, final_length=1, held_out_seeds=8 if scorer.learns else 4)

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
        self, study: Study, scorer: Scorer, seeds: int, workload: str, past_run: Callable[[], PastRun] | None
    ) -> None:
        """`workload` tags this search's trials. Trials with another tag guide the search, but are not ranked.

        Without a `past_run`, the sources are too unlike each other to share starting values.
        """
        self._study = study
        self._space = study.space
        self._scorer = scorer
        self._seeds = range(seeds)
        self._workload = workload
        self._past_run = past_run

    def run(self, trials: int, jobs: int, stages: Stages) -> None:
        """Adds `trials` trials. The base policy, the default numbers and the warm start go first, if they are new."""
        added = self._add_starts(trials, stages)
        if added == trials:
            return
        study = self._study.optuna
        is_new = len(self._study.trials()) == added
        seed = 0 if is_new else None
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=STARTUP_TRIALS, seed=seed, multivariate=True, group=True, constant_liar=True
        )
        study.pruner = WorkloadPruner(self._study, self._workload)
        prunable = (
            jobs == 1 or self._scorer.simulated
        )  # a real run that shares the machine would look slower than it is
        objective = partial(self._objective, self._anchor, self._ranges(), prunable, stages)
        study.optimize(
            objective, trials - added, n_jobs=jobs, catch=RunError, callbacks=[lambda *_: stages.advance(TRIALS)]
        )

    def winner(self, effort: Effort, stages: Stages) -> tuple[Policy, HeldOutGain] | None:
        """The best policy and its held-out gain, unless no trial both beat the base policy and stayed sound."""
        base = self._space.base
        distinct = {behaviour_of(policy): policy for policy in self._ranked()}
        better = list(takewhile(lambda policy: behaviour_of(policy) != behaviour_of(base), distinct.values()))
        best = self._final(better, effort, stages) if effort.final_seeds else next(iter(better), None)
        if best is None:
            return None
        # Use new seeds each time the study is continued. Otherwise repeated tries would overfit the held-out seeds.
        first = HELD_OUT_SEEDS + max(effort.held_out_seeds, 8) * len(self._study.trials())
        seeds = range(first, first + effort.held_out_seeds)
        return best, self._scorer.held_out_gain(best, base, seeds, partial(stages.advance, HELD_OUT))

    def _add_starts(self, most: int, stages: Stages) -> int:
        """Returns how many trials it added. Each policy is made only in its turn, as it depends on those before it."""
        starts: dict[str, Callable[[], Policy]] = {"base": lambda: self._space.base, "default": self._default_numbers}
        if self._past_run:
            starts["warm"] = lambda: self._anchor
        added = 0
        for name, make_policy in starts.items():
            if added == most:
                break
            policy = make_policy()
            if behaviour_of(policy) in map(behaviour_of, self._ranked()):
                continue
            try:
                self._add(policy, warm=name == "warm")
            except RunError as error:
                if name == "base":  # nothing can be compared with a base policy that doesn't run
                    raise
                stages.say(f"warning: a trial failed: {error}")
            stages.advance(TRIALS)
            added += 1
        return added

    def _final(self, candidates: list[Policy], effort: Effort, stages: Stages) -> Policy | None:
        seeds = range(FINAL_SEEDS, FINAL_SEEDS + effort.final_seeds)
        tick = partial(stages.advance, FINAL)
        for first in range(0, min(len(candidates), FINAL_ROUNDS * effort.finalists), effort.finalists):
            finalists = candidates[first : first + effort.finalists]
            already_counted = effort.finalists if first == 0 else 0
            stages.extend(FINAL, (len(finalists) - already_counted) * len(seeds))
            if best := self._scorer.best(finalists, seeds, effort.final_length, tick):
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
    def _warm_start(self) -> WarmStart | None:
        return warm_start_of(self._run, self._numbers, checked=self._scorer.learns) if self._run else None

    @property
    def _anchor(self) -> Policy:
        """Gives a trial every value that isn't searched."""
        return self._warm_start.policy if self._warm_start else self._numbers

    def _default_numbers(self) -> Policy:
        """The base policy, with the default of each number that it leaves open to the search."""
        ranges = self._space.judged(self._scorer.learns)
        return self._space.policy({key: each.nearest(Policy().get(key)) for key, each in ranges.items()})

    def _ranges(self) -> dict[str, Range]:
        ranges = self._space.judged(self._scorer.learns)
        warm = self._warm_start
        if not warm:
            return ranges
        start = warm.policy.start
        ends: dict[str, tuple[float, float]] = {}
        for knob, value in start.knobs.items():
            low, high = warm.knob_bounds.get(knob, (value, value))
            if low < high and knob != "lending":
                least = 0 if knob == "max_staleness" else math.floor(value / KNOB_REACH)
                ends[f"start.{knob}"] = max(low, least), min(high, math.ceil(max(value, 1) * KNOB_REACH))
        if warm.sets_rate and start.rate_scale and self._scorer.learns:
            ends["start.rate_scale"] = rounded(start.rate_scale / RATE_REACH), rounded(start.rate_scale * RATE_REACH)
        for key, asked in self._space.base.tune.items():
            has_effect = self._scorer.learns or key != "start.rate_scale"
            if key.startswith("start.") and asked != "pinned" and has_effect:
                ends[key] = asked[0], asked[1]
        return ranges | {key: Range.of(key, *each) for key, each in ends.items()}

    def _ranked(self) -> list[Policy]:
        return [self._study.policy_of(trial) for trial in self._study.ranked(self._workload)]

    def _objective(
        self, anchor: Policy, ranges: dict[str, Range], prunable: bool, stages: Stages, trial: optuna.Trial
    ) -> float:
        if len(self._study.trials_of(self._workload, *FINISHED)) < LARGE_SEARCH:
            major = [key for key in MAJOR_KEYS if self._scorer.learns or key != "start.batch_groups"]
            if not self._run:  # with no starting values, there is room for one more
                major.append("planner.bias_per_kl")
            ranges = {key: each for key, each in ranges.items() if key in major or asked_of(anchor, key)} or ranges
        values = {key: each.suggest(trial, key) for key, each in ranges.items()}
        policy = anchor.changed(values)
        if anchor.learned and self._run:
            planned = warm_start_of(self._run, policy).policy.start  # the best knobs depend on the cost of lag
            policy = policy.changed({f"start.{knob}": getattr(planned, knob) for knob in planned.knobs} | values)
            origin = f"searched: trial {trial.number} of the study {self._study.name}"
            policy = policy.changed({"learned.sources": anchor.learned.sources | dict.fromkeys(values, origin)})
        for key, value in self._notes(policy).items():
            trial.set_user_attr(key, value)

        def report(stage: int, gain: float) -> bool:
            trial.report(gain, stage)
            return prunable and trial.should_prune()

        try:
            return self._scorer.score(policy, self._seeds, report, prunable)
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

        def report(stage: int, gain: float) -> bool:
            reported[stage] = gain
            return False

        value = self._scorer.score(policy, self._seeds, report, prunable=False)
        ranges = self._ranges() if warm else self._space.judged(self._scorer.learns)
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
