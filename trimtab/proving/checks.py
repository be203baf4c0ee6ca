"""Fits a scenario's job to one CPU process, and checks it. The runs of one process share the checks' results."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from controller.policy import Policy
from trimtab.config.job import Cluster, Job, Start
from trimtab.data.held_out import HeldOut
from trimtab.data.text import read_text
from trimtab.errors import InputError
from trimtab.preflight.checks import CheckedJob, preflight
from trimtab.preflight.machines import this_machine
from trimtab.simulation.scenario import ProvingScenario

NO_HELD_OUT = "the job has no [eval], so its held-out reward is measured on a sample of the training prompts"

_latest: dict[str, CheckedJob] = {}


def checked_job(scenario: ProvingScenario, seed: int) -> CheckedJob:
    """The job as this run trains it. It ends with the scenario's hours, so its schedule runs over those."""
    job = scenario.job()
    if job.environment and job.environment.agent:
        raise InputError("an agent keeps its own time, so it can't be simulated; plan or simulate a run folder of its")
    if scenario.learner.text:
        read_text(Path(scenario.learner.text))
    own: dict[str, object] = {
        "seed": seed % 2**31,
        "learning_rate": job.train.learning_rate,
        "steps": None,
        "max_groups": None,
        "epochs": None,
        "target_reward": None,
        "max_time_s": 3600 * scenario.learner.max_hours,
    }
    job = job.updated(rollout={"engine": "torch"}, reward={"workers": 1})
    job = job.model_copy(update={"cluster": Cluster(device="cpu", slots=2), "start": Start()})
    inputs = inputs_of(job)
    if inputs not in _latest:
        _latest.clear()
        _latest[inputs] = _check(job)
    _check_prompts_fit(scenario, _latest[inputs])
    return _latest[inputs].updated(train=own)


def inputs_of(job: Job) -> str:
    """Equal for two jobs that differ only in their rate, seed and length, while their files are unchanged."""
    settings = job.model_dump(exclude={"train": {"learning_rate", "seed", "steps", "max_groups", "max_time_s"}})
    return repr([settings, [(path, path.stat().st_mtime_ns) for path in files_of(job)]])


def _check(job: Job) -> CheckedJob:
    checked = preflight(job, Policy(), lambda cluster: this_machine(cluster.device))
    if checked.held_out:
        return checked
    sample = HeldOut(checked.train, job.eval.max_prompts, checked.train.dataset)
    return replace(checked, held_out=sample, warnings=[*checked.warnings, NO_HELD_OUT])


def _check_prompts_fit(scenario: ProvingScenario, checked: CheckedJob) -> None:
    """The held-out prompts have been tokenized already, so they stand for all."""
    assert checked.held_out
    longest = max(len(prompt) for sample in checked.held_out.samples.values() for prompt in sample.tokens.values())
    scaled = longest * scenario.learner.prompt_scale
    capacity = scenario.profile.kv_capacity_tokens
    if scaled + scenario.max_tokens > capacity:
        raise InputError(
            f"a prompt of {longest} tokens stands for {scaled}, and its response for up to {scenario.max_tokens}, "
            f"but a sampler's KV cache holds {capacity}; lower learner.prompt_token_scale"
        )


def files_of(job: Job) -> Iterator[Path]:
    """The model's, the data's and the code's files. A folder stands for the files in it."""
    sources = [*(job.data.mix or ()), *(job.eval.sets or ())]
    code = [job.reward.function, *(job.reward.functions or {}).values()]
    if job.environment:
        code += filter(None, (job.environment.tools, job.environment.factory))
    names = [
        job.model.name,
        job.model.adapter,
        job.model.chat_template,
        job.data.path,
        job.eval.path,
        *(each.path for each in sources),
    ]
    names += [each.rpartition(":")[0] or each for each in code]
    for path in map(Path, filter(None, names)):
        yield from filter(Path.is_file, sorted(path.iterdir()) if path.is_dir() else [path])
