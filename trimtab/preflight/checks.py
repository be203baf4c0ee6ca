"""Makes every check that is possible before a model loads, the cheapest first."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from controller.knobs import Limits
from controller.model.costs import Costs
from controller.policy import Policy
from trimtab.errors import InputError
from trimtab.inputs.dataset import Dataset, load_dataset, require_answers
from trimtab.inputs.model_files import ModelInfo, check_model_folder, read_model_info
from trimtab.inputs.prompts import Prompts
from trimtab.job import Cluster, Data, Eval, Job
from trimtab.preflight.layout import count_slots, fit_to_machine
from trimtab.preflight.machines import Machine
from trimtab.preflight.memory_budget import MemoryBudget
from trimtab.profile import load_profile
from trimtab.rewards.pool import RewardDeclined, RewardError, RewardPool
from trimtab.steering.policy_file import check_policy


@dataclass(frozen=True)
class CheckedJob:
    """A job with every `auto` resolved, and what the checks learnt about its model, data and hardware."""

    job: Job
    policy: Policy
    limits: Limits
    model: ModelInfo
    train: Prompts
    held_out: Prompts | None
    profile: Costs | None
    machine: Machine
    memory: dict[str, Any] | None


def check_inputs(job: Job) -> tuple[Dataset, Dataset | None]:
    """Make the checks that need neither torch nor Ray, and return the data and the held-out set."""
    if job.cluster.slots:
        job.limits(job.cluster.slots)
    if job.cluster.profile:
        load_profile(job.cluster.profile)
    check_model_folder(job.model.name)
    dataset, held_out = _load(job.data, job.data), _load(job.eval, job.data) if job.eval.path else None
    asyncio.run(_check_reward(job, [dataset, held_out] if held_out else [dataset]))
    return dataset, held_out


def preflight(job: Job, policy: Policy, survey: Callable[[Cluster], Machine]) -> CheckedJob:
    dataset, held_out = check_inputs(job)
    machine, model = survey(job.cluster), read_model_info(job.model.name)
    slots = count_slots(job, machine)
    job = _fit_to_model(fit_to_machine(job, machine, slots), model)
    if model.shape:
        fewest = MemoryBudget(job, model.shape, machine).min_trainers(slots)
        job = job.updated(cluster={"min_trainers": max(fewest, job.cluster.min_trainers)})
    limits = job.limits(slots)
    check_policy(policy, limits)
    knobs = job.start.knobs(limits)

    def tokenized(rows: Dataset) -> Prompts:
        prompts = Prompts(rows, model.tokenizer, job.data.system_prompt, job.data.max_prompt_tokens)
        prompts.check()
        return prompts

    columns: dict[str, object] = {"prompt_column": dataset.prompt_column, "answer_column": dataset.answer_column}
    return CheckedJob(
        job=job.updated(
            start={name: getattr(knobs, name) for name in type(job.start).model_fields},
            data={} if held_out else columns,
        ),
        policy=policy,
        limits=limits,
        model=model,
        train=tokenized(dataset),
        held_out=tokenized(held_out) if held_out else None,
        profile=load_profile(job.cluster.profile).costs() if job.cluster.profile else None,
        machine=machine,
        memory=MemoryBudget(job, model.shape, machine).describe(knobs.trainers) if model.shape else None,
    )


def _load(source: Data | Eval, columns: Data) -> Dataset:
    assert source.path
    return load_dataset(source.path, columns.prompt_column, columns.answer_column, source.subset, source.split)


async def _check_reward(job: Job, datasets: list[Dataset]) -> None:
    pool = RewardPool(job.reward.function, 1, job.reward.timeout_s)
    doing = "can't be loaded"
    try:
        needs_answers = "answer" in await pool.start()
        for dataset in datasets:
            if needs_answers:
                require_answers(dataset)
            doing = f"failed when it was tried on row 0 of {dataset.source}"
            with contextlib.suppress(RewardDeclined):
                await pool.score(dataset, 0, [str(dataset.answer(0) or "A trial response.")])
    except RewardError as error:
        raise InputError(f"reward.function {job.reward.function!r} {doing}: {error}") from None
    finally:
        await pool.stop()


def _fit_to_model(job: Job, model: ModelInfo) -> Job:
    if model.max_positions is None:
        return job
    room = model.max_positions - job.rollout.max_tokens
    if room < 1:
        raise InputError(
            f"rollout.max_tokens is {job.rollout.max_tokens}, which leaves no room for a prompt "
            f"in the model's {model.max_positions} positions"
        )
    return job.updated(data={"max_prompt_tokens": min(job.data.max_prompt_tokens, room)})
