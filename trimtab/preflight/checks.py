"""Makes every check that is possible before a model loads, the cheapest first."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from controller.adaptation import adapted
from controller.knobs import Limits
from controller.model.costs import Costs
from controller.policy import Policy
from controller.setting import Setting
from trimtab.config.job import Cluster, Data, Eval, Job, Model
from trimtab.config.job_data import load_held_out, load_training_data, prompts_of
from trimtab.config.policy_file import check_policy, policy_warnings
from trimtab.config.profile import load_profile
from trimtab.config.trainer_settings import lora_of, loss_config
from trimtab.data.dataset import Dataset
from trimtab.data.held_out import HeldOut
from trimtab.data.model_files import ModelInfo, check_model_folder, read_model_info
from trimtab.data.prompts import Prompts
from trimtab.episodes.runner import Rules
from trimtab.preflight.data_doubts import data_doubts, held_out_doubts
from trimtab.preflight.environment_trial import try_environment
from trimtab.preflight.hidden_neighbours import hidden_neighbours
from trimtab.preflight.layout import count_slots, fit_to_machine, fit_to_model
from trimtab.preflight.machines import Machine
from trimtab.preflight.memory_budget import MemoryBudget
from trimtab.preflight.recipe_trial import recipe_doubts, try_adapter, try_loss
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
    model = read_model_info(job.model.name)
    slots = count_slots(job, machine)
    job = fit_to_model(fit_to_machine(job, machine, slots), model)
    if model.shape:
        fewest = MemoryBudget(job, model.shape, machine).min_trainers(slots)
        job = job.updated(cluster={"min_trainers": max(fewest, job.cluster.min_trainers)})
    if resuming and not job.cluster.min_trainers <= (job.start.trainers or 0) < slots:
        job = job.updated(start={"trainers": None})
    limits = job.limits(slots)
    check_policy(policy, limits, allow_contradictions=resuming)
    knobs = job.start.knobs(limits)
    try_loss(loss_config(job))
    rules = episode = None
    if job.environment:
        rules, trial, episode = try_environment(job, model, list(filter(None, (dataset, held_out))), reward_rows > 1)
    offers = list(rules.offers.values()) if rules else []
    doubts = [*trial.warnings, *try_adapter(job, lora_of(job)), *recipe_doubts(job), *policy_warnings(policy, limits)]
    doubts += hidden_neighbours(job, policy)

    tools = offers[0].tools if len(offers) == 1 else None  # so that a prompt is too long if it is with them

    def tokenized(rows: Dataset) -> Prompts:
        prompts = prompts_of(rows, job, model, "answer" in trial.arguments and not job.data.keep_unanswered, tools)
        prompts.check()
        return prompts

    train = tokenized(dataset)
    prompt_column = None if job.data.prompt_format else dataset.prompt_column
    sampled = HeldOut(tokenized(held_out), job.eval.max_prompts, dataset, job.has_factory) if held_out else None
    doubts += held_out_doubts(sampled, job) if sampled else ()
    checked = CheckedJob(
        job=job.updated(
            start={name: value for name, value in knobs._asdict().items() if name != "lending"},
            data={}
            if held_out or job.data.mix
            else {"prompt_column": prompt_column, "answer_column": dataset.answer_column},
        ),
        policy=policy,
        limits=limits,
        model=model,
        train=train,
        held_out=sampled,
        profile=load_profile(job.cluster.profile).costs() if job.cluster.profile else None,
        machine=machine,
        memory=MemoryBudget(job, model.shape, machine).describe(policy.starting_knobs(knobs, limits).trainers)
        if model.shape
        else None,
        warnings=[*data_doubts(train, job, trial.arguments, any(offer.tools for offer in offers)), *doubts],
        rules=rules,
        trial_episode=episode,
    )
    checked, notes = checked.under(policy)
    return replace(checked, adaptations=notes)


def load_source(source: Data | Eval, data: Data) -> Dataset:
    job = Job(model=Model(name="any"), data=data, eval=source if isinstance(source, Eval) else Eval())
    return load_held_out(job) or load_training_data(job)
