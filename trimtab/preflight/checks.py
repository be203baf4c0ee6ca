"""Makes every check that is possible before a model loads, the cheapest first."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from controller.adaptation import adapted
from controller.knobs import Knobs, Limits
from controller.model.costs import Costs
from controller.policy import Policy
from controller.setting import Setting
from trimtab.config.job import Cluster, Job
from trimtab.config.job_data import load_held_out, load_training_data, model_of, prompts_of
from trimtab.config.policy_file import check_policy, policy_warnings
from trimtab.config.profile import load_profile
from trimtab.config.trainer_settings import lora_of, loss_config
from trimtab.data.dataset import Dataset
from trimtab.data.held_out import HeldOut
from trimtab.data.model_files import ModelInfo, check_model_folder
from trimtab.data.prompts import Prompts
from trimtab.episodes.runner import Rules
from trimtab.errors import InputError
from trimtab.preflight.data_warnings import data_warnings, held_out_warnings
from trimtab.preflight.environment_trial import try_environment
from trimtab.preflight.hidden_neighbours import hidden_neighbours
from trimtab.preflight.layout import count_slots, fit_to_machine, fit_to_model, layout_warnings
from trimtab.preflight.machines import Machine
from trimtab.preflight.memory_budget import MemoryBudget, with_room_used
from trimtab.preflight.recipe_trial import recipe_warnings, try_adapter, try_loss
from trimtab.preflight.reward_trial import RewardTrial, try_reward


@dataclass(frozen=True)
class CheckedJob:
    """A job with every `auto` resolved, and what the checks learnt about its model, data and hardware."""

    job: Job
    policy: Policy
    limits: Limits
    model: ModelInfo
    train: Prompts
    held_out: HeldOut | None
    profile: Costs | None
    machine: Machine
    memory: dict[str, Any] | None
    warnings: list[str]
    """What looks wrong, but doesn't stop a run."""
    base_fingerprint: str | None = None
    """Identifies the weights that LoRA or a KL term keeps using. It is set once they have been downloaded."""
    adaptations: Sequence[str] = ()
    """How the policy's starting values were fitted to this job. They don't matter to a run that has a checkpoint."""
    rules: Rules | None = None
    """What a runner needs to know, if the job has an environment."""
    trial_episode: dict[str, Any] | None = None
    epoch_rows: int = 0
    """The rows that can be trained on. They are counted only for a job that sets `train.epochs`."""

    @property
    def max_groups(self) -> int | None:
        return self.job.train.most_groups(self.epoch_rows)

    @property
    def setting(self) -> Setting:
        return self.job.setting(self.limits.slots, self.model.fingerprint, self.machine.name)

    def updated(self, **sections: dict[str, object]) -> "CheckedJob":
        return replace(self, job=self.job.updated(**sections))

    def under(self, policy: Policy) -> tuple["CheckedJob", list[str]]:
        """Return this job with a policy that is adapted to it, and a sentence for each adaptation."""
        policy, notes = adapted(policy, self.setting, self.limits)
        return replace(self, policy=policy), notes


def check_inputs(job: Job, reward_rows: int = 1) -> tuple[Dataset, Dataset | None, RewardTrial]:
    """Make the checks that need neither torch nor Ray. Return the data, the held-out set and the reward's trial.

    An environment needs the tokenizer, so it and its rewards are tried later.
    """
    if job.cluster.slots:
        job.limits(job.cluster.slots)
    if job.cluster.profile:
        load_profile(job.cluster.profile)
    check_model_folder(job.model.name)
    dataset = load_training_data(job)
    held_out = load_held_out(job)
    if job.environment:
        return dataset, held_out, RewardTrial([], [])
    return dataset, held_out, asyncio.run(try_reward(job, dataset, held_out, reward_rows))


def preflight(
    job: Job, policy: Policy, survey: Callable[[Cluster], Machine], resuming: bool = False, reward_rows: int = 1
) -> CheckedJob:
    """A resume takes its knobs from its checkpoint, so it isn't refused for a `start.trainers` that no longer fits."""
    unsplit = job.updated(start={"trainers": None})
    dataset, held_out, trial = check_inputs(unsplit if resuming else job, reward_rows)
    machine = survey(job.cluster)
    model = model_of(job)
    job, limits = _laid_out(job, machine, model, resuming)
    check_policy(policy, limits, allow_contradictions=resuming)
    if job.start.colocated and not resuming and not policy.starting_knobs(job.start.knobs(limits), limits).lending:
        raise InputError(
            "start.colocated has the trainers sample, but the policy pins lending off; remove start.colocated, or use "
            'a policy such as sync, whose lending.use is "always"'
        )
    try_loss(loss_config(job))
    rules = episode = None
    if job.environment:
        datasets = [dataset, held_out] if held_out else [dataset]
        rules, trial, episode = try_environment(job, model, datasets, calls_tools=reward_rows > 1)
    job_warnings = [
        *trial.warnings,
        *try_adapter(job, lora_of(job)),
        *recipe_warnings(job),
        *layout_warnings(job, model),
        *policy_warnings(policy, limits),
        *hidden_neighbours(job, policy),
    ]

    train = _checked_prompts(dataset, job, model, trial, rules)
    samples = None
    if held_out:
        prompts = _checked_prompts(held_out, job, model, trial, rules)
        samples = HeldOut(prompts, job.eval.max_prompts, dataset, job.hands_over_rows)
        job_warnings += held_out_warnings(samples, job)
    has_tools = rules is not None and any(offer.tools for offer in rules.offers.values())

    knobs = job.start.knobs(limits)
    profile = job.cluster.profile
    memory = None
    if model.shape:
        memory = MemoryBudget(job, model.shape, machine).describe(policy.starting_knobs(knobs, limits).trainers)
    checked = CheckedJob(
        job=_with_choices(job, knobs, dataset),
        policy=policy,
        limits=limits,
        model=model,
        train=train,
        held_out=samples,
        profile=load_profile(profile).with_updates(job.train.updates).costs() if profile else None,
        machine=machine,
        memory=memory,
        warnings=[*data_warnings(train, job, trial.arguments, has_tools), *job_warnings],
        rules=rules,
        trial_episode=episode,
        epoch_rows=_usable_rows(train) if job.train.epochs else 0,
    )
    checked, notes = checked.under(policy)
    return replace(checked, adaptations=notes)


def _laid_out(job: Job, machine: Machine, model: ModelInfo, resuming: bool) -> tuple[Job, Limits]:
    slots = count_slots(job, machine)
    job = fit_to_model(fit_to_machine(job, machine, slots), model)
    if model.shape:
        job = with_room_used(job, model.shape, machine)
        fewest = MemoryBudget(job, model.shape, machine).min_trainers(slots)
        job = job.updated(cluster={"min_trainers": max(fewest, job.cluster.min_trainers)})
    if resuming and not job.cluster.min_trainers <= (job.start.trainers or 0) < slots:
        job = job.updated(start={"trainers": None})
    return job, job.limits(slots)


def _checked_prompts(dataset: Dataset, job: Job, model: ModelInfo, trial: RewardTrial, rules: Rules | None) -> Prompts:
    offers = list(rules.offers.values()) if rules else []
    tools = offers[0].tools if len(offers) == 1 else None  # so that a prompt is too long if it is with them
    needs_answers = "answer" in trial.arguments and not job.data.keep_unanswered
    prompts = prompts_of(dataset, job, model, needs_answers, tools)
    prompts.check()
    return prompts


def _usable_rows(prompts: Prompts) -> int:
    too_long, _ = prompts.count_too_long()
    return max(1, len(prompts.dataset) - too_long - len(prompts.unanswered))


def _with_choices(job: Job, knobs: Knobs, dataset: Dataset) -> Job:
    """Write the starting knobs into the job, and the columns that were guessed if they are those of its only data."""
    implied = ("lending", "trainers") if job.start.colocated else ("lending",)
    job = job.updated(start={name: value for name, value in knobs._asdict().items() if name not in implied})
    if job.eval.given or job.data.mix:
        return job
    prompt_column = None if job.data.prompt_format else dataset.prompt_column
    return job.updated(data={"prompt_column": prompt_column, "answer_column": dataset.answer_column})
