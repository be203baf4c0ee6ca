"""`trimtab run --study`: an ordinary run as a trial. Runs are costly, so each stays near the best known policy."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import optuna

from controller.policy import Policy
from trimtab.errors import InputError
from trimtab.study_address import StudyAddress
from trimtab.tuning.estimator import speed_over_default
from trimtab.tuning.space import Values
from trimtab.tuning.study import Study

KEYS_VARIED = 3
STRIDE = 0.12
"""The standard deviation of the change to a key, as a share of the key's range."""
FEWEST_RUNS_TO_TRUST = 4
ELITE_SHARE = 0.25

Summary = dict[str, Any]


class NoScore(Exception):
    """The run gives no score, so its trial fails. The training itself may have succeeded."""


def run_as_trial(
    url: str, name: str, base: Policy | None, train: Callable[[Policy], Summary], say: Callable[[str], None]
) -> Summary:
    study = Study(StudyAddress.of(url), name, base)
    with study.guarded():
        values = next_values(study)
    outcome: Summary = {}
    report: dict[str, Any] = {"url": str(study.address), "name": study.name, "trial": None, "score": None}

    def objective(trial: optuna.Trial) -> float:
        for key, each in study.space.ranges.items():
            each.suggest(trial, key)
        trial.set_user_attr("values", values)
        trial.set_user_attr("real_run", True)
        report["trial"] = trial.number
        say(f"This run is trial {trial.number} of the study {study}.")
        outcome.update(train(study.space.policy(values)))
        trial.set_user_attr("run_folder", outcome["run_folder"])
        return _score(outcome)

    def record(_: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        report["score"] = trial.value

    study.optuna.sampler = optuna.samplers.PartialFixedSampler(study.space.inside(values), study.optuna.sampler)
    try:
        with study.guarded():
            study.optuna.optimize(objective, 1, callbacks=[record])
    except Exception as error:  # if the run has a summary, return it whatever went wrong with the study
        if not outcome:
            raise
        say(f"warning: the run counts as a failed trial: {study.address.scrubbed(str(error))}")
    return outcome | {"study": report}


def next_values(study: Study) -> Values:
    """The next run's values: the base policy until a trial is scored, then the best known with a few keys changed."""
    space, count = study.space, len(study.trials())
    values = space.values(space.base)
    if not study.ranked():
        return values
    values |= _best_known(study)
    rng = np.random.default_rng(count)
    for key in rng.permutation(list(space.ranges))[:KEYS_VARIED].tolist():
        each = space.ranges[key]
        values[key] = each.at(each.position(values[key]) + float(np.clip(rng.standard_normal(), -2, 2)) * STRIDE)
    return values


def _best_known(study: Study) -> Values:
    """The mean of the best quarter of real runs, as one score is mostly luck. With too few runs, `tune`'s choice."""
    runs = [trial.user_attrs["values"] for trial in study.ranked() if trial.user_attrs.get("real_run")]
    if len(runs) < FEWEST_RUNS_TO_TRUST:
        chosen: Values = study.optuna.user_attrs.get("chosen", {})
        return chosen
    elite = runs[: max(2, math.ceil(ELITE_SHARE * len(runs)))]
    return {
        key: each.at(fmean(each.position(values[key]) for values in elite))
        for key, each in study.space.ranges.items()
        if all(key in values for values in elite)
    }


def _score(summary: Summary) -> float:
    if summary["status"] != "finished":
        raise NoScore(f"its status is {summary['status']}")
    if summary["policy_edited"]:
        raise NoScore("its policy was edited while it ran")
    if summary["faults"]:
        raise NoScore("it lost a worker, so its speed says little of its policy")
    try:
        return speed_over_default(Path(summary["run_folder"]))
    except InputError as error:
        raise NoScore(str(error)) from None
