"""Implements `trimtab tune`: opens the sources, runs the search and writes the policy file."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from controller.adaptation import adapted
from controller.policy import Policy
from trimtab.config.job import load_job
from trimtab.config.policy_file import load_policy
from trimtab.config.settings import read_settings
from trimtab.config.study_address import StudyAddress
from trimtab.errors import InputError, RunError
from trimtab.live.checkpoints.fingerprints import read_fingerprints
from trimtab.preflight.checks import check_inputs
from trimtab.simulation.processes import Submit
from trimtab.simulation.scenario import load_scenario
from trimtab.tuning import plots, progress
from trimtab.tuning.output import check_writable, write_policy
from trimtab.tuning.own_loop import is_own_loop, warm_start_of
from trimtab.tuning.past_run import PastRun
from trimtab.tuning.policy_scores import Judge, Verdict
from trimtab.tuning.pools import open_pool
from trimtab.tuning.real_trials import Objective, RealRuns
from trimtab.tuning.search import LARGE_SEARCH, Effort, Search
from trimtab.tuning.sources import Simulated, Source
from trimtab.tuning.space import rounded
from trimtab.tuning.study import FINISHED, Study
from trimtab.tuning.trial_runners import Runners
from trimtab.tuning.warm_start import Lessons, lessons_of
from trimtab.tuning.workloads import workload_tag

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
    objective: Objective = "reward"
    try_default: bool = True
    """Whether the default policy's numbers are tried right after the base policy's."""


@dataclass(frozen=True)
class Choice:
    policy: Policy
    finding: str
    gain: float = 1.0
    """The gain that the held-out check confirmed."""


def tune(paths: Sequence[Path], out: Path, options: Options) -> dict[str, Any]:
    base = load_policy(options.policy)
    if any(map(is_own_loop, paths)):
        return _from_own_loop(paths, out, base)
    processes = options.jobs or min(len(os.sched_getaffinity(0)), MOST_DEFAULT_JOBS)
    with open_pool(processes, options.address) as submit, contextlib.closing(Runners()) as runners:
        judge = Judge(sources := [_source(path, base, submit, runners, options) for path in paths])
        check_writable(out)
        study = Study(StudyAddress.of(options.study or f"{out.with_suffix('')}.db"), options.study_name, base)
        base, run = study.space.base, _last_run(sources)
        teacher = _teacher(sources, run, base)
        with study.guarded():
            seeds = options.seeds or _usual_seeds(study, sources, judge, options.trials)
            workload = _workload(sources, seeds)
            if fingerprints := [read_fingerprints(each.job) for each in sources if isinstance(each, RealRuns)]:
                workload = workload_tag(study, workload, sorted(fingerprints, key=str))
            trials = len(study.trials_of(workload, *FINISHED)) + options.trials
            warm = lessons_of(teacher(), base) if teacher and (run or not trials) else None
            if warm and warm.notable and options.trials and not out.exists():
                write_policy(out, warm.policy, str(study), 0, paths, _warm_finding(warm))
                print(f"Wrote a warm start to {out}. Press Ctrl-C to keep it without a search.", file=sys.stderr)
            search, effort = Search(study, judge, seeds, workload, teacher), Effort.of(judge, trials)
            jobs = processes if judge.simulated or options.jobs else 1  # real runs would disturb each other's timing
            with progress.shown(effort.stages(options.trials, seeds) if trials else {}) as stages:
                search.run(options.trials, jobs, options.try_default, stages)
                choice = _choose(partial(search.winner, effort, stages) if trials else None, judge, base, warm)
            study.choose(choice.policy)
            finished, part = len(study.trials(*FINISHED)), study.part(workload)

    write_policy(out, choice.policy, str(study), finished, paths, choice.finding)
    page = out.with_name(f"{out.stem}.plots.html") if (importances := plots.importances(part)) else None
    if page:
        plots.write_plots(page, part, importances, judge.score_name)
    searched = {"trials": finished, "simulated": judge.simulated, "importances": importances}
    return _result(choice, base, out) | searched | {"plots": page and str(page), "study": str(study.address)}


def _from_own_loop(paths: Sequence[Path], out: Path, base: Policy) -> dict[str, Any]:
    if len(paths) > 1:
        raise InputError("the run of a loop of your own can't be tuned together with others; give only its folder")
    check_writable(out)
    choice = Choice(*warm_start_of(paths[0], base))
    write_policy(out, choice.policy, None, 0, paths, choice.finding)
    no_search = {"trials": 0, "simulated": False, "importances": {}, "plots": None, "study": None}
    return _result(choice, base, out) | no_search


def _result(choice: Choice, base: Policy, out: Path) -> dict[str, Any]:
    keys = [*(f"start.{key}" for key in type(base.start).model_fields), *Policy.numbers()]
    pairs = {key: [base.get(key), choice.policy.get(key)] for key in keys}
    return {
        "held_out_gain": choice.gain,
        "policy": str(out),
        "improved": choice.policy != base,
        "finding": choice.finding,
        "changes": {key: pair for key, pair in pairs.items() if pair[1] not in (pair[0], None)},
    }


def _source(path: Path, base: Policy, submit: Submit, runners: Runners, options: Options) -> Source:
    if path.is_dir():
        return Simulated(path, PastRun.read(path), base, submit)
    if not {"model", "data"} & read_settings(path).keys():
        return Simulated(path, load_scenario(path), base, submit)
    check_inputs(job := load_job(path))
    return RealRuns(path, job, options.trial_s, options.objective, runners)


def _last_run(sources: Sequence[Source]) -> PastRun | None:
    """The last source, if all the sources are runs of one model on one kind of hardware."""
    runs = [source.run for source in sources if isinstance(source, Simulated) and source.run]
    alike = (
        run.setting.has_model_of(runs[-1].setting) and run.setting.has_hardware_of(runs[-1].setting) for run in runs
    )
    return runs[-1] if len(runs) == len(sources) and all(alike) else None


def _teacher(sources: Sequence[Source], run: PastRun | None, base: Policy) -> Callable[[], PastRun] | None:
    return partial(sources[-1].past_run, base) if run or len(sources) == 1 else None


def _usual_seeds(study: Study, sources: Sequence[Source], judge: Judge, trials: int) -> int:
    """A small search under the formula gets fewer seeds. A search that goes on keeps the number that it had."""
    if not judge.simulated:
        return 1
    most = max(2, 4 // len(sources))
    had = next((seeds for seeds in (most, 2) if study.trials_of(_workload(sources, seeds))), None)
    return had or (most if trials >= LARGE_SEARCH or judge.learns else 2)


def _workload(sources: Sequence[Source], seeds: int) -> str:
    return hashlib.sha256(repr((sorted(source.identity for source in sources), seeds)).encode()).hexdigest()[:12]


def _choose(
    winner: Callable[[], tuple[Policy, Verdict] | None] | None, judge: Judge, base: Policy, warm: Lessons | None
) -> Choice:
    """A simulation of a run can't judge its learning rate, so a warm start that changes the rate is never dropped."""
    nothing = "It found nothing to gain, so this is the base policy."
    try:
        found = winner() if winner else None
        why = "No trial beat the base policy." if winner else "No trial has run."
    except RunError as error:
        found, why, nothing = None, f"The check failed: {error}.", "So this is the base policy."
    if found:
        policy, verdict = found
        seeds = f"on {verdict.seeds} seeds that the search never saw ({'simulated' if judge.simulated else 'measured'})"
        if warm and warm.changes_rate and not policy.learned:
            kept = {"start": warm.policy.start, "learned": warm.policy.learned, "collapse": warm.policy.collapse}
            policy = policy.model_copy(update=kept)
        if verdict.reliable:
            gain = (
                f"{verdict.gain:.3f} times the base policy's {judge.score_name}, and at least {verdict.lowest_gain:.3f}"
            )
            return Choice(_as_it_starts(policy), f"Held-out gain: {gain}, {seeds}.", verdict.gain)
        scored = f"The best trial scored {verdict.gain:.3f} (lower bound {verdict.lowest_gain:.3f})"
        why = f"{scored} {seeds}, which is not reliably better."
    if warm and (warm.changes_rate if winner else warm.notable):
        return Choice(warm.policy, f"{why} {_warm_finding(warm)}" if winner else _warm_finding(warm))
    if warm and not winner:
        why = "The run's own starting values were about as good as any."
    return Choice(base, f"Held-out gain: 1.000. {why} {nothing}")


def _as_it_starts(policy: Policy) -> Policy:
    """States the rate for the starting batch, so that the file shows what a run will begin with."""
    if policy.learned and policy.start.rate_scale and policy.start.batch_groups:
        policy, _ = adapted(policy, policy.learned, None)
        return policy.changed({"start.rate_scale": rounded(policy.get("start.rate_scale"))})
    return policy


def _warm_finding(warm: Lessons) -> str:
    rate = f", and its learning rate is {warm.rate_factor:.2g} times as high" if warm.changes_rate else ""
    return (
        f"This is a warm start, which no trial has checked. Its knobs are predicted to be {warm.speed:.2f} times "
        f"as fast as the job's starting values{rate}."
    )
