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
from trimtab.installs import require_whole_product
from trimtab.live.checkpoints.fingerprints import read_fingerprints
from trimtab.preflight.checks import check_inputs
from trimtab.preflight.machines import this_machine
from trimtab.simulation.processes import Submit
from trimtab.simulation.scenario import load_scenario
from trimtab.tuning import plots, progress
from trimtab.tuning.output import check_writable, write_policy
from trimtab.tuning.own_loop import is_own_loop, tune_own_loop
from trimtab.tuning.past_run import PastRun
from trimtab.tuning.policy_scores import HeldOutGain, Scorer
from trimtab.tuning.real_trials import Objective, RealRuns
from trimtab.tuning.search import LARGE_SEARCH, Effort, Search
from trimtab.tuning.simulation_pool import open_pool
from trimtab.tuning.sources import Simulated, Source
from trimtab.tuning.space import rounded
from trimtab.tuning.study import FINISHED, Study
from trimtab.tuning.trial_pool import TrialPool
from trimtab.tuning.warm_start import WarmStart, warm_start_of
from trimtab.tuning.workloads import workload_tag

MOST_DEFAULT_JOBS = 8
"""A cap on the default number of parallel trials, since trials that run together can't learn from each other."""
NOTHING_TO_GAIN = "It found nothing to gain, so this is the base policy."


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
    with open_pool(processes, options.address) as submit, contextlib.closing(TrialPool()) as pool:
        sources = [_source(path, base, submit, pool, options) for path in paths]
        scorer = Scorer(sources)
        _check_parallel(sources, options)
        check_writable(out)
        study = Study(StudyAddress.of(options.study or f"{out.with_suffix('')}.db"), options.study_name, base)
        base = study.space.base
        run = _last_run(sources)
        past_run = partial(sources[-1].past_run, base) if run or len(sources) == 1 else None
        with study.guarded():
            seeds = options.seeds or _usual_seeds(study, sources, scorer, options.trials)
            workload = _workload(sources, seeds)
            if fingerprints := [read_fingerprints(each.job) for each in sources if isinstance(each, RealRuns)]:
                workload = workload_tag(study, workload, sorted(fingerprints, key=str))
            trials = len(study.trials_of(workload, *FINISHED)) + options.trials
            warm = warm_start_of(past_run(), base) if past_run and (run or not trials) else None
            if warm and warm.notable and options.trials and not out.exists():
                write_policy(out, warm.policy, str(study), 0, paths, _warm_finding(warm))
                print(f"Wrote a warm start to {out}. Press Ctrl-C to keep it without a search.", file=sys.stderr)
            search = Search(study, scorer, seeds, workload, past_run)
            effort = Effort.of(scorer, trials)
            jobs = processes if scorer.simulated or options.jobs else 1  # real runs would disturb each other's timing
            with progress.shown(effort.stages(options.trials, seeds) if trials else {}) as stages:
                search.run(options.trials, jobs, stages)
                if trials:
                    choice = _after_trials(partial(search.winner, effort, stages), scorer, base, warm)
                else:
                    choice = _without_trials(base, warm)
            study.choose(choice.policy)
            finished = len(study.trials(*FINISHED))
            part = study.part(workload)

    write_policy(out, choice.policy, str(study), finished, paths, choice.finding)
    importances = plots.importances(part)
    page = out.with_name(f"{out.stem}.plots.html") if importances else None
    if page:
        plots.write_plots(page, part, importances, scorer.score_name)
    searched = {"trials": finished, "simulated": scorer.simulated, "importances": importances}
    return _result(choice, base, out) | searched | {"plots": page and str(page), "study": str(study.address)}


def _from_own_loop(paths: Sequence[Path], out: Path, base: Policy) -> dict[str, Any]:
    if len(paths) > 1:
        raise InputError("the run of a loop of your own can't be tuned together with others; give only its folder")
    check_writable(out)
    choice = Choice(*tune_own_loop(paths[0], base))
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


def _source(path: Path, base: Policy, submit: Submit, pool: TrialPool, options: Options) -> Source:
    if path.is_dir():
        return Simulated(path, PastRun.read(path), base, submit)
    if not {"model", "data"} & read_settings(path).keys():
        return Simulated(path, load_scenario(path), base, submit)
    require_whole_product("tuning with real runs")
    job = load_job(path)
    check_inputs(job)
    return RealRuns(path, job, options.trial_s, options.objective, pool)


def _check_parallel(sources: Sequence[Source], options: Options) -> None:
    """Trials that start together would each find the same GPUs free."""
    own_machine = [each.job.cluster for each in sources if isinstance(each, RealRuns) and not each.job.cluster.address]
    if (options.jobs or 1) > 1 and any(this_machine(cluster.device).on_cuda for cluster in own_machine):
        raise InputError(
            "--jobs would put several runs on the same GPUs; leave it out, or start one `trimtab tune` for each set of "
            "GPUs, with its own CUDA_VISIBLE_DEVICES and the same --study"
        )


def _last_run(sources: Sequence[Source]) -> PastRun | None:
    """The last source, if all the sources are runs of one model on one kind of hardware."""
    runs = [source.run for source in sources if isinstance(source, Simulated) and source.run]
    if len(runs) < len(sources):
        return None
    last = runs[-1].setting
    alike = all(run.setting.has_model_of(last) and run.setting.has_hardware_of(last) for run in runs)
    return runs[-1] if alike else None


def _usual_seeds(study: Study, sources: Sequence[Source], scorer: Scorer, trials: int) -> int:
    """A small search under the formula gets fewer seeds. A search that goes on keeps the number that it had."""
    if not scorer.simulated:
        return 1
    most = max(2, 4 // len(sources))
    for seeds in (most, 2):
        if study.trials_of(_workload(sources, seeds)):
            return seeds
    return most if trials >= LARGE_SEARCH or scorer.learns else 2


def _workload(sources: Sequence[Source], seeds: int) -> str:
    return hashlib.sha256(repr((sorted(source.identity for source in sources), seeds)).encode()).hexdigest()[:12]


def _without_trials(base: Policy, warm: WarmStart | None) -> Choice:
    if warm and warm.notable:
        return Choice(warm.policy, _warm_finding(warm))
    why = "The run's own starting values were about as good as any." if warm else "No trial has run."
    return Choice(base, f"Held-out gain: 1.000. {why} {NOTHING_TO_GAIN}")


def _after_trials(
    winner: Callable[[], tuple[Policy, HeldOutGain] | None], scorer: Scorer, base: Policy, warm: WarmStart | None
) -> Choice:
    """A simulation of a run can't judge its learning rate, so a warm start that changes the rate is never dropped."""
    why = "No trial beat the base policy."
    conclusion = NOTHING_TO_GAIN
    try:
        found = winner()
    except RunError as error:
        found = None
        why = f"The check failed: {error}."
        conclusion = "So this is the base policy."
    if found:
        policy, held_out = found
        how = "simulated" if scorer.simulated else "measured"
        seeds = f"on {held_out.seeds} seeds that the search never saw ({how})"
        if warm and warm.changes_rate and not policy.learned:
            kept = {"start": warm.policy.start, "learned": warm.policy.learned, "collapse": warm.policy.collapse}
            policy = policy.model_copy(update=kept)
        if held_out.reliable:
            gain = f"{held_out.gain:.3f} times the base policy's {scorer.score_name}"
            finding = f"Held-out gain: {gain}, and at least {held_out.lowest_gain:.3f}, {seeds}."
            return Choice(_as_it_starts(policy), finding, held_out.gain)
        scored = f"The best trial scored {held_out.gain:.3f} (lower bound {held_out.lowest_gain:.3f})"
        why = f"{scored} {seeds}, which is not reliably better."
    if warm and warm.changes_rate:
        return Choice(warm.policy, f"{why} {_warm_finding(warm)}")
    return Choice(base, f"Held-out gain: 1.000. {why} {conclusion}")


def _as_it_starts(policy: Policy) -> Policy:
    """States the rate for the starting batch, so that the file shows what a run will begin with."""
    if policy.learned and policy.start.rate_scale and policy.start.batch_groups:
        policy, _ = adapted(policy, policy.learned, None)
        return policy.changed({"start.rate_scale": rounded(policy.get("start.rate_scale"))})
    return policy


def _warm_finding(warm: WarmStart) -> str:
    rate = f", and its learning rate is {warm.rate_factor:.2g} times as high" if warm.changes_rate else ""
    return (
        f"This is a warm start, which no trial has checked. Its knobs are predicted to be {warm.speed:.2f} times "
        f"as fast as the job's starting values{rate}."
    )
