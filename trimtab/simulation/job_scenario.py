"""Makes a scenario from a job that has not been run, and plans it over a range of gradient noise scales."""

from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from controller.knobs import Knob
from controller.model.memory import kv_capacity_tokens
from controller.policy import Policy
from trimtab.errors import InputError
from trimtab.gpus import GPUS
from trimtab.inputs.model_files import ModelInfo, check_model_folder, read_model_info
from trimtab.inputs.settings import validated
from trimtab.job import DEFAULT_STEPS, Job
from trimtab.preflight.checks import load_source, prompts_of
from trimtab.profile import Profile, load_profile
from trimtab.simulation.first_principles import ModelOnGpu, derive_profile, with_lora
from trimtab.simulation.scenario import Scenario, scenario_from
from trimtab.simulation.shopping import Wishes, best_option, fitting_trainers, own_option, variant, whole_plan
from trimtab.simulation.widths import LAYER_MS, WIDTHS

NOISE_SCALES = (16, 64, 256)
"""In groups. The plan is for the middle one."""
USUAL_GPU, USUAL_GPUS = "H100", 8
RESPONSE_SHARE = 0.3
"""The assumed mean length of a response, as a share of the most that it may have."""
SAMPLED_PROMPTS = 200


class Given(NamedTuple):
    """What the command line adds to the job."""

    gpus: int | None = None
    response_tokens: float | None = None


class JobScenario(Scenario):
    """A batch with more groups than the data has prompts would repeat some, and gain less than the formula says."""

    most_groups: int | None

    def space(self) -> dict[Knob, tuple[int, int]]:
        return super().space() | ({"batch_groups": (1, self.most_groups)} if self.most_groups else {})


def plan_job(job: Job, given: Given, wishes: Wishes) -> dict[str, Any]:
    """Every option does as much learning as the job's own settings would do by its end."""
    if job.environment:
        raise InputError(
            "a job doesn't say how long its environment takes; run it for a few steps, and plan the run folder"
        )
    notes: list[str] = []
    check_model_folder(job.model.name)
    model = read_model_info(job.model.name)
    prompt_tokens, prompts = _prompts(job, model, notes)
    values = _values(job, model, prompt_tokens, given, notes)
    most_groups = prompts and max(prompts, job.start.batch_groups)
    scenarios = [_scenario(job, values, noise, most_groups) for noise in NOISE_SCALES]
    result = whole_plan(scenarios[len(scenarios) // 2], wishes, keeps_slots=False)
    noise_range = []
    for noise, scenario in zip(NOISE_SCALES, scenarios, strict=True):
        best = best_option(variant(scenario, result["gpus_per_slot"], result["gpus"]) or scenario)
        speed = own_option(scenario)["hours"] / best["hours"]
        noise_range.append({"noise_scale_groups": noise, **best, "speed_over_yours": speed})
    return result | {"noise_range": noise_range, "notes": notes}


def _values(job: Job, model: ModelInfo, prompt_tokens: float, given: Given, notes: list[str]) -> dict[str, Any]:
    cluster, rollout = job.cluster, job.rollout
    if not (given.gpus or cluster.slots):
        notes.append(f"the cluster is taken to have {USUAL_GPUS} GPUs; give --gpus")
    if not given.response_tokens:
        notes.append(f"responses are taken to average {RESPONSE_SHARE:.0%} of max_tokens; give --response-tokens")
    elif given.response_tokens > rollout.max_tokens:
        raise InputError(f"--response-tokens is above rollout.max_tokens ({rollout.max_tokens})")
    if not (job.train.steps or job.train.max_groups or job.train.max_time_s):
        notes.append(f"the job is taken to reach its target in {DEFAULT_STEPS} steps")
    gpus = given.gpus or (cluster.slots * cluster.gpus_per_slot if cluster.slots else USUAL_GPUS)
    profile, start = _profile(job, model, notes), job.start.model_dump(exclude_none=True)
    if job.start.trainers:  # they keep their share of the cluster, or else their GPUs
        slots = gpus // profile.gpus_per_slot
        factor = slots / cluster.slots if cluster.slots else cluster.gpus_per_slot / profile.gpus_per_slot
        start["trainers"] = fitting_trainers(job.start.trainers * factor, slots, profile)
    return {
        "gpus": gpus,
        "group_size": rollout.group_size,
        "max_tokens": rollout.max_tokens,
        "max_concurrency": rollout.max_concurrency,
        "staleness_ceiling": job.train.staleness_ceiling,
        "overlap_sync": not cluster.profile,
        "start": start,
        "profile": profile,
        "phase": {
            "at": 0.0,
            "prompt_tokens": prompt_tokens,
            "response_tokens": given.response_tokens or max(1.0, RESPONSE_SHARE * rollout.max_tokens),
            "bias_per_lag": Policy().planner.bias_per_lag,
        },
    }


def _scenario(job: Job, values: dict[str, Any], noise: int, most_groups: int | None) -> JobScenario:
    trainers = values["start"].get("trainers")
    unsplit = {key: value for key, value in values["start"].items() if key != "trainers"}
    phases = [values["phase"] | {"noise_scale_groups": noise}]
    scenario = scenario_from(values | {"phase": phases, "start": unsplit}, "the job")
    trainers = trainers and max(trainers, scenario.profile.min_trainers)  # which is known only now
    scenario = scenario.model_copy(update={"start": scenario.start.model_copy(update={"trainers": trainers})})
    own, train = own_option(scenario), job.train
    ends = train.steps, (train.max_groups or 0) / job.start.batch_groups, (train.max_time_s or 0) / own["step_s"]
    steps = min(filter(None, ends), default=DEFAULT_STEPS)
    progress = scenario.target_progress * steps * own["step_s"] / (3600 * own["hours"])
    fields: dict[str, Any] = dict(scenario) | {"target_progress": progress, "most_groups": most_groups}
    return JobScenario.model_construct(**fields)


def _profile(job: Job, model: ModelInfo, notes: list[str]) -> Profile:
    cluster, rank = job.cluster, job.model.lora_rank
    if cluster.profile:
        profile = load_profile(cluster.profile)
        notes.append(f"speeds are from the profile {Path(cluster.profile).name}, whatever cluster.gpu says")
    elif model.shape:
        gpu = cluster.gpu or USUAL_GPU
        fitting = (each for each in WIDTHS if kv_capacity_tokens(model.shape, GPUS[gpu].memory_bytes, each))
        width = max(cluster.gpus_per_slot, next(fitting, 1))
        wanted = {"model": job.model.name, "gpu": gpu, "gpus_per_slot": width}
        profile = derive_profile(validated(ModelOnGpu, wanted, "the job"), Path())
        base_ms = max(profile.decode.base_ms, LAYER_MS * model.shape.layers)  # small weights are read faster than that
        profile = profile.model_copy(update={"decode": profile.decode.model_copy(update={"base_ms": base_ms})})
        notes.append(
            f"speeds are assumed from the data sheet of the {gpu} (cluster.gpu); `trimtab bench` measures them"
        )
    else:
        raise InputError(f"the speed of {job.model.name} can't be predicted; set cluster.profile, from `trimtab bench`")
    if rank and profile.memory and not profile.memory.lora_rank:
        profile = with_lora(profile, rank)
        notes.append("what LoRA saves in training and in weight sync is assumed")
    return profile.model_copy(update={"min_trainers": max(profile.min_trainers, cluster.min_trainers)})


def _prompts(job: Job, model: ModelInfo, notes: list[str]) -> tuple[float, int | None]:
    """The prompts' mean length and their number. A plan may come before the data does."""
    if (path := job.data.path) and Path(path).is_absolute() and not Path(path).exists():
        notes.append(f"{path} doesn't exist, so prompts are taken to be half of data.max_prompt_tokens")
        return max(1.0, job.data.max_prompt_tokens / 2), None
    prompts = prompts_of(load_source(job.data, job.data), job, model, needs_answers=False)
    prompts.check()
    rows = np.random.default_rng(0).permutation(len(prompts.dataset))[:SAMPLED_PROMPTS].tolist()
    lengths = [len(tokens) for row in rows if (tokens := prompts.fitting(row))]
    return fmean(lengths or [job.data.max_prompt_tokens]), len(prompts.dataset)
