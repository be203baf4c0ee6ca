"""The search: trials on shared seeds, a final round among the best, and a check of the winner on held-out seeds."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import optuna
from optuna.trial import TrialState
from rich.progress import Progress

from controller.policy import Policy
from trimtab.errors import RunError
from trimtab.tuning.judge import Judge, Verdict
from trimtab.tuning.space import Values
from trimtab.tuning.study import FINISHED, Study

FINAL_SEEDS, HELD_OUT_SEEDS = 100_000, 200_000
"""The first seeds of the final round and of the held-out check. The trials' seeds start at 0."""
FEWEST_TRIALS_TO_RANK_KEYS = 10


class Effort(NamedTuple):
    finalists: int
    final_seeds: int
    held_out_seeds: int


SIMULATED, REAL = Effort(5, 3, 8), Effort(1, 0, 3)


class Search:
    def __init__(self, study: Study, judge: Judge, seeds: int, workload: str, progress: Progress) -> None:
        """`workload` tags this search's trials. Trials with another tag guide the search, but are not ranked."""
        self._workload = workload
        self._study, self._space, self._judge, self._progress = study, study.space, judge, progress
        self._seeds = range(seeds)

    def run(self, trials: int, jobs: int, starts: list[Policy]) -> None:
        """Adds `trials` trials. The base policy and `starts` go first, unless the study has scored them already."""
        bar, added = self._bar("Trials", trials), 0
        given = [self._space.values(self._space.base), *(self._space.inside(self._space.values(p)) for p in starts)]
        for values in given:
            if added < trials and values not in self._ranked():
                self._add(values)
                bar()
                added += 1
        study, alone = self._study.optuna, len(self._study.trials()) == added
        study.sampler = optuna.samplers.TPESampler(seed=0 if alone else None, constant_liar=True)
        self._may_prune = jobs == 1  # a real run that shares the machine would look slower than it is
        study.optimize(self._objective, trials - added, n_jobs=jobs, catch=RunError, callbacks=[lambda *_: bar()])

    def winner(self) -> tuple[Policy, Verdict | None]:
        """The best policy and its held-out verdict. The verdict is None if the best policy is the base policy."""
        effort, base = SIMULATED if self._judge.simulated else REAL, self._space.base
        known = self._space.values(base)
        ranked = [self._space.policy(known | values) for values in self._ranked()]
        finalists = list({policy.model_dump_json(): policy for policy in ranked}.values())[: effort.finalists] or [base]
        best = finalists[0]
        if len(finalists) > 1:
            seeds = range(FINAL_SEEDS, FINAL_SEEDS + effort.final_seeds)
            best = self._judge.best(finalists, seeds, self._bar("Final", len(finalists) * len(seeds)))
        if best == base:
            return base, None
        # Use new seeds each time the study is continued. Otherwise repeated tries would overfit the held-out seeds.
        first = HELD_OUT_SEEDS + effort.held_out_seeds * len(self._study.trials())
        seeds = range(first, first + effort.held_out_seeds)
        return best, self._judge.verdict(best, base, seeds, self._bar("Held out", len(seeds)))

    def importances(self) -> dict[str, float]:
        if len(self._study.trials(TrialState.COMPLETE)) < FEWEST_TRIALS_TO_RANK_KEYS:
            return {}
        with warnings.catch_warnings(action="ignore"):
            evaluator = optuna.importance.PedAnovaImportanceEvaluator()
            found = optuna.importance.get_param_importances(self._study.optuna, evaluator=evaluator)
        return {key: float(share) for key, share in found.items()}

    def finished(self) -> int:
        return len(self._study.trials(*FINISHED))

    def _ranked(self) -> list[Values]:
        scored = [trial.user_attrs for trial in self._study.ranked()]
        return [each["values"] for each in scored if each.get("workload") == self._workload]

    def _objective(self, trial: optuna.Trial) -> float:
        values = {key: each.suggest(trial, key) for key, each in self._space.ranges.items()}
        trial.set_user_attr("values", values)
        trial.set_user_attr("workload", self._workload)
        try:
            return self._judge.score(self._space.policy(values), self._seeds, self._may_prune)
        except RunError as error:
            trial.set_user_attr("error", str(error))
            self._progress.console.print(f"warning: trial {trial.number} failed: {error}")
            raise

    def _add(self, values: Values) -> None:
        """Scores `values`, and only then stores the trial.

        That keeps the base policy as trial 0, even if a process is killed or another runs beside this one.
        Optuna's parameters must lie in their ranges, but the base policy's need not, so `values` records what ran.
        """
        trial = optuna.trial.create_trial(
            params=self._space.inside(values),
            distributions={key: each.distribution for key, each in self._space.ranges.items()},
            value=self._judge.score(self._space.policy(values), self._seeds),
            user_attrs={"values": values, "workload": self._workload},
        )
        self._study.optuna.add_trial(trial)

    def _bar(self, title: str, total: int) -> Callable[[], None]:
        task = self._progress.add_task(title, total=total)

        def advance() -> None:
            self._progress.advance(task)
            done = int(self._progress.tasks[task].completed)
            if not self._progress.console.is_terminal and done * 10 // total > (done - 1) * 10 // total:
                self._progress.console.print(f"{title}: {done} of {total}")

        return advance
