"""Implements `trimtab tune`: opens the sources, runs the search and writes the policy file."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from controller.policy import Policy
from trimtab.errors import RunError
from trimtab.inputs.settings import read_settings
from trimtab.job import load_job
from trimtab.preflight.checks import check_inputs
from trimtab.simulation.processes import Submit
from trimtab.simulation.scenario import load_scenario
from trimtab.steering.policy_file import load_policy
from trimtab.study_address import StudyAddress
from trimtab.tuning.estimator import workload_of
from trimtab.tuning.judge import Judge, Verdict
from trimtab.tuning.output import check_writable, write_policy
from trimtab.tuning.pools import open_pool
from trimtab.tuning.real_trials import Objective, RealRuns
from trimtab.tuning.search import Search
from trimtab.tuning.sources import Simulated, Source
from trimtab.tuning.study import Study

MOST_DEFAULT_JOBS = 8
"""A cap on the default number of parallel trials, since trials that run together can't learn from each other."""


@dataclass(frozen=True)
class Options:
    policy: str = "default"
    study: str | None = None
    study_name: str = "trimtab"
    trials: int = 60
    seeds: int | None = None
    jobs: int | None = None
    address: str | None = None
    trial_s: float = 300.0
    objective: Objective = "goodput"
    try_default: bool = True
    """Whether the default policy's numbers are tried right after the base policy's."""


def tune(paths: Sequence[Path], out: Path, options: Options) -> dict[str, Any]:
    base = load_policy(options.policy)
    processes = options.jobs or min(len(os.sched_getaffinity(0)), MOST_DEFAULT_JOBS)
    with open_pool(processes, options.address) as submit:
        judge = Judge(sources := [_source(path, base, submit, options) for path in paths])
        check_writable(out)
        study = Study(StudyAddress.of(options.study or f"{out.with_suffix('')}.db"), options.study_name, base)
        seeds = options.seeds or (max(2, 4 // len(paths)) if judge.simulated else 1)
        jobs = processes if judge.simulated or options.jobs else 1  # real runs would disturb each other's timing
        with _progress_bars() as progress, study.guarded():
            search = Search(study, judge, seeds, _workload(sources, seeds), progress)
            search.run(options.trials, jobs, [Policy()] if options.try_default else [])
            try:
                winner, verdict = search.winner()
                finding = _finding(verdict, judge.simulated)
            except RunError as error:
                verdict, finding = None, f"Held-out gain: 1.000. The check failed, so this is the base policy: {error}"
            trials, importances = search.finished(), search.importances()
            if not (verdict and verdict.reliable):
                winner = base
            study.optuna.set_user_attr("chosen", study.space.values(winner))

    write_policy(out, winner, str(study), trials, paths, finding)
    before, after = study.space.values(base), study.space.values(winner)
    return {
        "trials": trials,
        "held_out_gain": verdict.gain if verdict and verdict.reliable else 1.0,
        "policy": str(out),
        "improved": winner != base,
        "simulated": judge.simulated,
        "finding": finding,
        "changes": {key: [before[key], after[key]] for key in before if before[key] != after[key]},
        "importances": importances,
        "study": str(study.address),
    }


def _source(path: Path, base: Policy, submit: Submit, options: Options) -> Source:
    if path.is_dir():
        return Simulated(path, workload_of(path), True, base, submit)
    if not {"model", "data"} & read_settings(path).keys():
        return Simulated(path, load_scenario(path), False, base, submit)
    check_inputs(job := load_job(path))
    return RealRuns(path, job, options.trial_s, options.objective)


def _workload(sources: Sequence[Source], seeds: int) -> str:
    return hashlib.sha256(repr((sorted(source.identity for source in sources), seeds)).encode()).hexdigest()[:12]


def _finding(verdict: Verdict | None, simulated: bool) -> str:
    if verdict is None:
        return "Held-out gain: 1.000. No trial beat the base policy, so this is the base policy."
    figures = f"on {verdict.seeds} seeds that the search never saw ({'simulated' if simulated else 'measured'})"
    if verdict.reliable:
        return f"Held-out gain: {verdict.gain:.3f} over the base, and at least {verdict.lowest_gain:.3f}, {figures}."
    return (
        f"Held-out gain: 1.000. The best trial scored {verdict.gain:.3f} (lower bound {verdict.lowest_gain:.3f}) "
        f"{figures}. That is not reliably better, so this is the base policy."
    )


def _progress_bars() -> Progress:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
