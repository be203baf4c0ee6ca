"""The schema of a scenario file: a cluster, and a workload that changes as the run goes on."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from controller.knobs import KNOBS, Knob, Knobs, Limits
from controller.section import Section
from controller.setting import Setting
from controller.signals.estimates import Estimates
from trainer.updates import Updates
from trimtab.config.job import Job, Start
from trimtab.config.profile import Profile, load_profile, profile_from
from trimtab.config.settings import read_settings, validated
from trimtab.data.memory import ENGINE_SHARE, Training, fewest_ranks, sampler_budget, trainer_budget
from trimtab.errors import InputError
from trimtab.simulation.first_principles import ModelOnGpu, derive_profile, with_overlap
from trimtab.simulation.job_learning import JobLearning, with_job_keys
from trimtab.simulation.learning.tasks import TaskName
from trimtab.simulation.widths import widened, widths_of

NOMINAL_LEARNING_RATE = 1e-6
"""This only fills the records. The formula uses just the multiple of it that the controller sets."""


class Phase(Section):
    at: float = Field(ge=0, le=1, description="When these values apply, as a share of `target_progress`")
    prompt_tokens: float = Field(ge=1, description="The length of every prompt")
    response_tokens: float = Field(ge=1, description="The mean response length, before the cap at `max_tokens`")
    length_sigma: float = Field(0.8, ge=0, le=3, description="The standard deviation of log response length")
    within_group_sigma: float = Field(0.5, ge=0, description="The standard deviation of log length within a group")
    noise_scale_groups: float = Field(gt=0, description="The on-policy gradient noise scale, counting skipped groups")
    zero_advantage_share: float = Field(0.0, ge=0, lt=1, description="The share of groups whose rewards are all equal")
    ess_decay_per_lag: float = Field(0.02, ge=0, description="How fast 1/ESS grows with lag at the job's learning rate")
    bias_per_lag: float = Field(0.0, ge=0, description="Progress lost for each step of mean lag; it can't be measured")

    @model_validator(mode="before")
    @classmethod
    def _default_within_whole(cls, values: Any) -> Any:
        sigma = values.get("length_sigma") if isinstance(values, dict) else None
        narrow = isinstance(sigma, int | float) and 0 <= sigma < cls.model_fields["within_group_sigma"].default
        return {"within_group_sigma": sigma} | values if narrow else values

    @model_validator(mode="after")
    def _part_within_whole(self) -> Self:
        if self.within_group_sigma > self.length_sigma:
            raise ValueError(f"within_group_sigma {self.within_group_sigma} is above length_sigma {self.length_sigma}")
        return self


class Event(Section):
    at: float = Field(ge=0, le=1, description="When the event happens, as a share of `target_progress`")
    gpus: int | None = Field(None, ge=1, description="The new number of GPUs in the cluster")
    decode_slowdown: float | None = Field(None, gt=0, description="A factor on the profile's sampling times")
    train_slowdown: float | None = Field(None, gt=0, description="A factor on the profile's training times")
    sync_s: float | None = Field(None, ge=0, description="Replaces the profile's `publish_s` and `load_s`")

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.model_dump(exclude_none=True).keys() == {"at"}:
            raise ValueError("this event changes nothing; give it gpus, decode_slowdown, train_slowdown or sync_s")
        return self


class RealLearning(Section):
    task: TaskName = Field(description="What the policy learns: dense, sparse, noisy, long or mixed")
    learning_rate: float = Field(gt=0, le=100, description="The job's learning rate, for the starting batch size")
    target_reward: float = Field(0.8, gt=0, le=1, description="The held-out reward at which the run ends")
    max_hours: float = Field(24.0, gt=0, description="A run that hasn't reached the target by now ends anyway")


class SimulatedEnvironment(Section):
    turns: float = Field(ge=1, description="The mean number of the model's replies, which share its response tokens")
    max_turns: int = Field(8, ge=1, le=10_000, description="The most replies in one episode")
    observation_tokens: float = Field(ge=0, le=1e9, description="The mean length of one observation")
    wait_s: float = Field(ge=0, le=1e6, description="The mean time of an ordinary call between two turns")
    wait_sigma: float = Field(0.5, ge=0, le=3, description="The standard deviation of the log of that time")
    slow_share: float = Field(0.0, ge=0, le=1, description="The share of calls that are slow")
    slow_wait_s: float = Field(0.0, ge=0, le=1e6, description="The time of a slow call")
    reset_s: float = Field(0.0, ge=0, le=1e6, description="The time to start an episode")
    max_episodes: int = Field(1024, ge=1, le=2**30, description="The most episodes in flight that a policy may set")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.turns > self.max_turns:
            raise ValueError(f"turns is {self.turns}, above max_turns ({self.max_turns})")
        if self.slow_share and not self.slow_wait_s:
            raise ValueError("slow_share needs a slow_wait_s")
        return self


class Scenario(Section):
    format_version: Literal[1] = 1
    gpus: int = Field(ge=1, le=2**16, description="The number of GPUs in the cluster")
    gpus_per_slot: int | None = Field(
        None,
        ge=1,
        description="The samplers' tensor-parallel width, to which the profile is scaled; by default its own",
    )
    overlap_sync: bool = Field(
        False, description="Let weights travel while both roles work, as in a live run, at assumed copy speeds"
    )
    group_size: int = Field(8, ge=1, le=1024, description="The number of rollouts for each prompt")
    max_tokens: int = Field(16384, ge=1, description="The most tokens in one response")
    max_concurrency: int = Field(512, ge=1, description="The highest concurrency that a policy may set")
    staleness_ceiling: int = Field(8, ge=0, le=1024, description="The highest staleness limit that a policy may set")
    target_progress: float = Field(300.0, gt=0, description="The progress at which the run ends, in noise-free steps")
    ess_at_lag_0: float = Field(0.997, gt=0, le=1, description="The ESS when sampler and trainer have the same weights")
    ess_lag_power: float = Field(1.5, ge=1, le=2, description="1/ESS grows with lag to this power")
    timing_noise: float = Field(0.03, ge=0, le=1, description="The relative standard deviation of timings")
    noise_dimensions: int = Field(6, ge=1, le=10_000, description="Gradient dimensions; fewer give noisier readings")
    controller_has_profile: bool = Field(False, description="Whether the controller is told the profile's costs")
    reward_workers: int | None = Field(
        None, ge=1, le=2**20, description="How many groups can be scored at once; by default there is no limit"
    )
    learner: RealLearning | None = None
    environment: SimulatedEnvironment | None = None
    start: Start = Start()
    profile: Profile
    phase: list[Phase] = Field(min_length=1)
    event: list[Event] = Field(default_factory=list)

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        _check_order("phase", [phase.at for phase in self.phase])
        _check_order("event", [event.at for event in self.event])
        if any(event.gpus and not event.at for event in self.event):
            raise ValueError("an event at 0 can't change gpus; set the scenario's own gpus instead")
        profile = self.profile
        fewest = profile.min_trainers * profile.gpus_per_slot
        for gpus in (self.gpus, *(event.gpus for event in self.event if event.gpus)):
            if gpus < fewest:
                raise ValueError(f"the model doesn't fit: its trainer needs at least {fewest} GPUs, not {gpus}")
            if gpus % profile.gpus_per_slot:
                raise ValueError(f"{gpus} GPUs don't divide into the profile's slots of {profile.gpus_per_slot}")
        longest = self._longest_sequence_tokens()
        if longest > profile.kv_capacity_tokens:
            raise ValueError(
                f"one response may reach {longest:.0f} tokens with its prompt, but a sampler's KV cache holds "
                f"{profile.kv_capacity_tokens}; lower max_tokens"
            )
        self.start.check_against(self.limits())
        return self

    def _longest_sequence_tokens(self) -> float:
        return self.max_tokens + max(phase.prompt_tokens for phase in self.phase)

    def limits(self) -> Limits:
        return Limits(
            slots=self.gpus // self.profile.gpus_per_slot,
            min_trainers=self.profile.min_trainers,
            staleness_ceiling=self.staleness_ceiling,
            max_concurrency=self.max_concurrency,
            group_size=self.group_size,
            max_tokens=self.max_tokens,
            kv_capacity_tokens=self.profile.kv_capacity_tokens,
            reward_workers=self.reward_workers,
            max_episodes=self.environment.max_episodes if self.environment else None,
        )

    def space(self) -> dict[Knob, tuple[int, int]]:
        """The bounds within which fixed settings are searched for."""
        limits = self.limits()
        return {knob: limits.bounds(knob) for knob in KNOBS}

    @property
    def learning_rate(self) -> float:
        return self.learner.learning_rate if self.learner else NOMINAL_LEARNING_RATE

    def setting(self) -> Setting:
        """What a policy's findings are matched against. Those of a simulation never pass for a real model's."""
        memory = self.profile.memory
        width = self.profile.gpus_per_slot
        return Setting(
            model=self._model_in_words(),
            architecture=f"{memory.layers} layers of {memory.hidden}" if memory else None,
            hardware=f"simulated slots of {width} x {memory.gpu_gb:g} GB" if memory else None,
            slots=self.limits().slots,
            learning_rate=self.learning_rate,
            batch_groups=min(self.start.batch_groups, 2**20),
        )

    def _model_in_words(self) -> str:
        return f"the simulated task {self.learner.task}" if self.learner else "the simulator's formula"

    def training(self) -> Training:
        longest = math.ceil(self._longest_sequence_tokens())
        memory = self.profile.memory
        if memory is None:
            return Training(longest)
        return Training(
            longest,
            checkpointing=memory.activation_checkpointing,
            lora_rank=memory.lora_rank,
            reference=memory.kl_term,
        )

    def widths(self) -> list[int]:
        """The widths of slot that can be planned for, narrowest first."""
        return [self.gpus_per_slot] if self.gpus_per_slot else widths_of(self.profile)

    def profile_at(self, width: int) -> Profile:
        return widened(self.profile, width)

    def memory_use(self, trainers: int) -> dict[str, Any] | None:
        memory = self.profile.memory
        if not memory:
            return None
        width = self.profile.gpus_per_slot
        gpu_bytes = 1e9 * memory.gpu_gb
        return {
            "device_bytes": gpu_bytes,
            "min_trainers": self.profile.min_trainers,
            "trainers": trainers,
            "trainer": trainer_budget(memory.shape, self.training(), trainers * width),
            "sampler": sampler_budget(memory.shape, ENGINE_SHARE * gpu_bytes, width),
        }

    def with_extra_work(self, estimates: Estimates) -> Estimates:
        """Adds the work that a scenario's keys can't describe. Only the scenario of a job has any."""
        return estimates

    @property
    def updates(self) -> Updates:
        """The optimizer updates of a step, where the profile doesn't count them yet."""
        return Updates()

    def starting_knobs(self) -> Knobs:
        return self.start.knobs(self.limits())


class ProvingScenario(Scenario):
    """A scenario whose learner is a job. A real model is trained, and its own tokens set the lengths."""

    learner: JobLearning  # type: ignore[assignment]
    phase: list[Phase] = Field(min_length=1, exclude=True)
    """A stand-in, which only bounds the longest sequence."""

    def job(self) -> Job:
        return self.learner.load()

    def limits(self) -> Limits:
        replaces_equal = self._job.algorithm.resolved().equal_rewards == "replace"
        return replace(super().limits(), replaces_equal=replaces_equal, momentum=self._job.train.momentum)

    @property
    def updates(self) -> Updates:
        return self._job.train.updates

    @cached_property
    def _job(self) -> Job:
        return self.job()

    def _model_in_words(self) -> str:
        job = Path(self.learner.job)
        return f"the job {job.parent.name}/{job.name} under a simulated clock"


def _check_order(name: str, times: list[float]) -> None:
    for number, (earlier, later) in enumerate(pairwise(times), 2):
        if later < earlier:
            raise ValueError(f"{name}s are out of order: {name} {number} is at {later}, after one at {earlier}")


def is_job(values: dict[str, Any]) -> bool:
    return "model" in values and "data" in values


def load_scenario(path: Path, overrides: Iterable[str] = ()) -> Scenario:
    values = read_settings(path, overrides)
    if is_job(values):
        raise InputError(f"{path} is a job, not a scenario; `trimtab calibrate` makes a scenario from a run of it")
    return scenario_from(values, str(path), path.parent)


def scenario_from(values: dict[str, Any], source: str, base: Path = Path()) -> Scenario:
    """A value of the wrong type is passed on as it is, so that the schema's own message names it."""
    learner = values.get("learner")
    if isinstance(learner, dict) and not learner.keys() & {"job", "task"}:
        raise InputError(f"{source}: [learner] needs job, the path of a job file, or else task, a simulated learner")
    names_a_job = isinstance(learner, dict) and "job" in learner
    schema = ProvingScenario if names_a_job else Scenario
    values = with_job_keys(values, source, base) if names_a_job else dict(values)
    values["profile"] = _given_profile(values.get("profile"), source, base)
    if isinstance(values["profile"], Profile):
        values["profile"] = _scaled_profile(values["profile"], values, source)
    phases = values.get("phase")
    if isinstance(phases, list) and all(isinstance(phase, dict) for phase in phases):
        values["phase"] = _with_inherited_keys(phases)
    values["profile"] = _fitting_profile(validated(schema, values, source), source)
    return validated(schema, values, source)


def _given_profile(given: Any, source: str, base: Path) -> Any:
    """A profile may be given by its name or file, as a model on a GPU, or in full."""
    if given is None:
        raise InputError(f'{source}: profile is required, such as profile = "h100-qwen3-8b"')
    if isinstance(given, str):
        return load_profile(given, base)
    if not isinstance(given, dict):
        return given
    if "model" in given or "gpu" in given:
        return derive_profile(validated(ModelOnGpu, given, f"{source}, [profile]"), base)
    return profile_from(given, f"{source}, [profile]", base)


def _scaled_profile(profile: Profile, values: dict[str, Any], source: str) -> Profile:
    """Applies the scenario's `gpus_per_slot` and `overlap_sync`."""
    width = values.get("gpus_per_slot")
    if isinstance(width, int):
        widths = widths_of(profile)
        if width not in widths:
            raise InputError(f"{source}: gpus_per_slot is {width}, but this profile can be scaled only to {widths}")
        profile = widened(profile, width)
    return with_overlap(profile) if values.get("overlap_sync") is True else profile


def _with_inherited_keys(phases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A phase inherits every key except `at` from the phase before."""
    whole = []
    inherited: dict[str, Any] = {}
    for phase in phases:
        whole.append(inherited | phase)
        inherited = {key: value for key, value in whole[-1].items() if key != "at"}
    return whole


def _fitting_profile(scenario: Scenario, source: str) -> Profile:
    """Raises `min_trainers` to what the scenario's longest sequence needs."""
    profile = scenario.profile
    if not profile.memory:
        return profile
    ranks = fewest_ranks(profile.memory.shape, scenario.training(), 1e9 * profile.memory.gpu_gb)
    if not ranks:
        raise InputError(f"{source}: the model doesn't fit: a response's activations fill a GPU; lower max_tokens")
    fewest = max(profile.min_trainers, math.ceil(ranks / profile.gpus_per_slot))
    return profile.model_copy(update={"min_trainers": fewest})
