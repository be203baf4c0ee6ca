"""The `[learner]` section of a scenario that names a job, and the scenario's keys that follow from that job."""

from pathlib import Path
from typing import Any

from pydantic import Field

from controller.section import Section
from trimtab.config.job import Job, load_job
from trimtab.config.settings import absolute_path, validated
from trimtab.errors import InputError


class JobLearning(Section):
    job: str = Field(min_length=1, description="The job file whose model is trained")
    set: list[str] = Field([], description="Changes to that job, each as `KEY=VALUE`")
    token_scale: int = Field(1, ge=1, le=10**6, description="The simulated tokens that each generated token stands for")
    prompt_token_scale: int | None = Field(
        None, ge=1, le=10**6, description="The same for prompts and observations; by default `token_scale`"
    )
    max_hours: float = Field(gt=0, le=10**5, description="The simulated time at which the run ends")
    target_reward: float | None = Field(None, description="End earlier, once the held-out reward has reached this")
    evaluations: int = Field(
        10, ge=1, le=10_000, description="Evaluations after the start's, evenly spaced over `max_hours`"
    )
    learning_rate: float | None = Field(None, gt=0, description="Replaces the job's learning rate")
    text: str | None = Field(
        None, min_length=1, description="A plain text file on which to measure the perplexity at the start and the end"
    )

    @property
    def prompt_scale(self) -> int:
        return self.prompt_token_scale or self.token_scale

    def load(self) -> Job:
        rate = [f"train.learning_rate={self.learning_rate!r}"] if self.learning_rate else []
        return load_job(Path(self.job), [*self.set, *rate])


def with_job_keys(values: dict[str, Any], source: str, folder: Path) -> dict[str, Any]:
    """Add what the job says to a scenario's values. A section of the wrong type is left for the schema to name."""
    learner = validated(JobLearning, values["learner"], f"{source}, [learner]")
    paths = {"job": learner.job, "text": learner.text}
    learner = learner.model_copy(update={key: str(absolute_path(path, folder)) for key, path in paths.items() if path})
    job = learner.load()
    learner = learner.model_copy(update={"learning_rate": job.train.learning_rate})
    if "phase" in values:
        raise InputError(f"{source}: the lengths of a job come from its model, so remove [[phase]]")
    if "environment" in values and not job.environment:
        raise InputError(f"{source}: {learner.job} has no environment, so remove [environment]")

    fixed = {"group_size": job.rollout.group_size, "max_tokens": job.rollout.max_tokens * learner.token_scale}
    for key, value in fixed.items():
        if values.get(key, value) != value:
            raise InputError(f"{source}: {key} is {values[key]!r:.100}, but the job makes it {value}; remove the key")
    ceilings = {"staleness_ceiling": job.train.staleness_ceiling, "max_concurrency": job.rollout.max_concurrency}
    stand_in = {"at": 0.0, "prompt_tokens": 1, "response_tokens": 1, "noise_scale_groups": 1}
    whole = ceilings | values | fixed | {"learner": learner, "phase": [stand_in]}

    sections = {"start": job.start.model_dump(exclude={"trainers"})}
    if job.environment:
        limits = job.environment.model_dump(include={"max_turns", "max_episodes"})
        sections["environment"] = limits | {"turns": 1, "observation_tokens": 0, "wait_s": 0}
    for name, of_job in sections.items():
        given = values.get(name, {})
        whole[name] = of_job | given if isinstance(given, dict) else given
    return whole
