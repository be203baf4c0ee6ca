"""Makes a scenario from a job that has not been run, and plans it over a range of gradient noise scales."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pydantic import InstanceOf

from controller.knobs import Knob
from controller.policy import Policy
from controller.signals.estimates import Estimates
from trimtab.config.job import DEFAULT_STEPS, Job
from trimtab.config.job_data import load_held_out, load_training_data, model_of, prompts_of
from trimtab.config.profile import Profile
from trimtab.config.settings import validated
from trimtab.data.model_files import ModelInfo, check_model_folder
from trimtab.data.prompts import Prompts
from trimtab.errors import InputError
from trimtab.preflight.layout import fit_to_model
from trimtab.simulation.planning.cluster_size import (
    Constraints,
    best_option,
    fitting_trainers,
    own_option,
    variant,
    whole_plan,
)
from trimtab.simulation.planning.evaluation_cost import EstimatesWithEvaluations, Evaluations
from trimtab.simulation.planning.job_keys import unpredicted_keys
from trimtab.simulation.planning.job_slots import Slot, slots_of
from trimtab.simulation.scenario import Scenario

NOISE_SCALES = (16, 64, 256)
"""In groups, counting those with equal rewards. The plan is for the middle one."""
USUAL_GPUS = 8
RESPONSE_SHARE = 0.3
"""The assumed mean length of a response, as a share of the most that it may have."""
EQUAL_SHARE = 0.25
"""The assumed share of groups whose rewards are all equal."""
SAMPLED_PROMPTS = 200
FEWEST_STEPS = 50
"""A batch isn't grown so far that the run has fewer steps. Adam needs dozens, however little noise they have."""


class Given(NamedTuple):
    """What the command line adds to the job."""

    gpus: int | None = None
    response_tokens: float | None = None
    equal_share: float | None = None


class JobScenario(Scenario):
    """A scenario whose memory is the job's, and which has the work that only a job's keys describe."""

    slots_by_width: dict[int, InstanceOf[Slot]]
    most_groups: int | None
    """A batch with more groups than the data has prompts would repeat some, and gain less than the formula says."""
    replaced_share: float
    """The share of the sampled groups that don't count toward a batch."""
    evaluations: InstanceOf[Evaluations] | None

    def space(self) -> dict[Knob, tuple[int, int]]:
        return super().space() | ({"batch_groups": (1, self.most_groups)} if self.most_groups else {})

    def widths(self) -> list[int]:
        return list(self.slots_by_width)

    def profile_at(self, width: int) -> Profile:
        return self.slots_by_width[width].profile

    def memory_use(self, trainers: int) -> dict[str, Any] | None:
        budget = self.slots_by_width[self.profile.gpus_per_slot].budget
        return budget.describe(trainers) | {"min_trainers": self.profile.min_trainers} if budget else None

    def with_extra_work(self, estimates: Estimates) -> Estimates:
        """Each group of a batch brings those that it replaced. A batch of such groups has less noise."""
        kept = 1 - self.replaced_share
        work = replace(estimates.work, group_size=round(estimates.work.group_size / kept))
        learning = replace(estimates.learning, noise_groups=kept * estimates.learning.noise_groups)
        estimates = replace(estimates, work=work, learning=learning)
        if not self.evaluations:
            return estimates
        return EstimatesWithEvaluations(
            **vars(estimates), evaluations=self.evaluations, target_progress=self.target_progress
        )


def plan_job(job: Job, given: Given, constraints: Constraints) -> dict[str, Any]:
    """Every option does as much learning as the job's own settings would do by its end."""
    notes: list[str] = []
    scenarios = scenarios_of_job(job, given, notes)
    result = whole_plan(scenarios[len(scenarios) // 2], constraints, keeps_slots=False)
    noise_range = []
    for noise, scenario in zip(NOISE_SCALES, scenarios, strict=True):
        best = best_option(variant(scenario, result["gpus_per_slot"], result["gpus"]) or scenario)
        speed = own_option(scenario)["hours"] / best["hours"]
        noise_range.append({"noise_scale_groups": noise, **best, "speed_over_yours": speed})
    return result | {"noise_range": noise_range, "notes": notes}


def scenarios_of_job(job: Job, given: Given, notes: list[str]) -> list[JobScenario]:
    """A scenario for each of `NOISE_SCALES`. What they assume is added to `notes`."""
    if job.environment:
        raise InputError(
            "a job doesn't say how long its environment takes; run it for a few steps, and plan the run folder"
        )
    check_model_folder(job.model.name)
    model = model_of(job)
    job = fit_to_model(job, model)
    gpus, response_tokens, equal_share = _assumptions(job, given, notes)
    slots = slots_of(job, model, gpus, notes)
    profile = slots[min(slots)].profile
    prompt_tokens, prompts = _prompts(job, model, notes)
    if job.train.epochs and not prompts:
        notes.append(
            f"train.epochs needs the data, so without another end the job is taken to have {DEFAULT_STEPS} steps"
        )
    replaces = job.algorithm.resolved().equal_rewards == "replace"
    phase = {
        "at": 0.0,
        "prompt_tokens": prompt_tokens,
        "response_tokens": response_tokens,
        "zero_advantage_share": equal_share if replaces or not job.algorithm.needs_every_group else 0.0,
        "bias_per_lag": Policy().planner.bias_per_lag,
    }
    values = {
        "gpus": gpus,
        "group_size": job.rollout.group_size,
        "max_tokens": job.rollout.max_tokens,
        "max_concurrency": job.rollout.max_concurrency,
        "staleness_ceiling": job.train.staleness_ceiling,
        "reward_workers": job.reward.workers,
        "start": _start(job, gpus, profile, notes),
        "profile": profile,
        "slots_by_width": slots,
        "most_groups": max(prompts, job.start.batch_groups) if prompts else None,
        "replaced_share": equal_share if replaces else 0.0,
        "evaluations": _evaluations(job, notes),
    }
    if keys := unpredicted_keys(job):
        notes.append(f"only a run can show what {', '.join(keys)} will cost or save; plan its folder to count that")
    phases = ([phase | {"noise_scale_groups": noise}] for noise in NOISE_SCALES)
    return [
        _until_the_end(validated(JobScenario, values | {"phase": each}, "the job"), job, prompts) for each in phases
    ]


def _assumptions(job: Job, given: Given, notes: list[str]) -> tuple[int, float, float]:
    """The GPUs, the mean length of a response, and the share of groups whose rewards are equal."""
    cluster = job.cluster
    rollout = job.rollout
    if not (given.gpus or cluster.slots):
        notes.append(f"the cluster is taken to have {USUAL_GPUS} GPUs; give --gpus")
    if not given.response_tokens:
        notes.append(f"responses are taken to average {RESPONSE_SHARE:.0%} of max_tokens; give --response-tokens")
    elif given.response_tokens > rollout.max_tokens:
        raise InputError(f"--response-tokens is above rollout.max_tokens ({rollout.max_tokens})")
    if given.equal_share is None:
        notes.append(f"{EQUAL_SHARE:.0%} of the groups are taken to have equal rewards; give --equal-share")
    if not job.train.has_length:
        notes.append(f"the job is taken to reach its target in {DEFAULT_STEPS} steps")
    own_gpus = cluster.slots * cluster.gpus_per_slot if cluster.slots else USUAL_GPUS
    response_tokens = given.response_tokens or max(1.0, RESPONSE_SHARE * rollout.max_tokens)
    equal_share = EQUAL_SHARE if given.equal_share is None else given.equal_share
    return given.gpus or own_gpus, response_tokens, equal_share


def _start(job: Job, gpus: int, profile: Profile, notes: list[str]) -> dict[str, Any]:
    """The job's `[start]`. Its trainers keep their share of the cluster, or else their GPUs."""
    cluster = job.cluster
    start = job.start.model_dump(exclude_none=True)
    if job.start.trainers:
        slots = gpus // profile.gpus_per_slot
        factor = slots / cluster.slots if cluster.slots else cluster.gpus_per_slot / profile.gpus_per_slot
        start["trainers"] = fitting_trainers(job.start.trainers * factor, slots, profile)
        if round(job.start.trainers * factor) < profile.min_trainers:
            notes.append(f"start.trainers is too few for the trainer, so `yours` has {start['trainers']}")
    return start


def _until_the_end(scenario: JobScenario, job: Job, rows: int | None) -> JobScenario:
    """Sets the target to the progress that the job's own settings make by the first of its ends."""
    own = own_option(scenario)
    train = job.train
    groups_a_step = job.start.batch_groups / (1 - scenario.replaced_share)
    ends = train.steps, (train.most_groups(rows or 0) or 0) / groups_a_step, (train.max_time_s or 0) / own["step_s"]
    steps = min(filter(None, ends), default=DEFAULT_STEPS)
    progress = scenario.target_progress * steps * own["step_s"] / (3600 * own["hours"])
    most_groups = scenario.most_groups
    if (share := progress / FEWEST_STEPS) < 1:  # the largest share of signal that a step may have
        noise = scenario.phase[0].noise_scale_groups * (1 - scenario.replaced_share)
        most_groups = min(most_groups or 2**20, max(job.start.batch_groups, int(noise * share / (1 - share))))
    return scenario.model_copy(update={"target_progress": progress, "most_groups": most_groups})


def _evaluations(job: Job, notes: list[str]) -> Evaluations | None:
    settings = job.eval
    if not settings.given:
        return None
    paths = [source.path for source in settings.sets or ()] or [settings.path or ""]
    if missing := _first_missing(paths):
        notes.append(f"{missing} doesn't exist, so each held-out set is taken to have eval.max_prompts prompts")
        prompts = len(paths) * settings.max_prompts
    else:
        held_out = load_held_out(job)
        assert held_out
        prompts = sum(min(len(rows), settings.max_prompts) for _, rows in held_out.parts.values())
    return Evaluations(prompts, settings.samples, settings.every_steps, settings.overlap)


def _prompts(job: Job, model: ModelInfo, notes: list[str]) -> tuple[float, int | None]:
    """The prompts' mean length and their number. A plan may come before the data does."""
    sources = job.data.mix or ()
    if missing := _first_missing([source.path for source in sources] or [job.data.path or ""]):
        notes.append(f"{missing} doesn't exist, so prompts are taken to be half of data.max_prompt_tokens")
        return max(1.0, job.data.max_prompt_tokens / 2), None
    prompts = prompts_of(load_training_data(job), job, model, needs_answers=False)
    prompts.check()
    parts = [rows for _, rows in prompts.dataset.parts.values()]
    weights = [source.weight for source in sources if source.weight] or [len(rows) for rows in parts]
    lengths = [_mean_length(prompts, rows) or job.data.max_prompt_tokens for rows in parts]
    return fmean(lengths, weights), len(prompts.dataset)


def _mean_length(prompts: Prompts, rows: range) -> float | None:
    sample = np.random.default_rng(0).permutation(len(rows))[:SAMPLED_PROMPTS]
    lengths = [len(tokens) for index in sample if (tokens := prompts.fitting(rows[index]))]
    return fmean(lengths) if lengths else None


def _first_missing(paths: list[str]) -> str | None:
    return next((path for path in paths if Path(path).is_absolute() and not Path(path).exists()), None)
