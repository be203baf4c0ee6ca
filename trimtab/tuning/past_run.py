"""A run that has ended, as tuning reads it."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from controller.knobs import KNOBS, Knob, Knobs
from controller.setting import Setting, scale_limit
from trimtab.config.job import Job, Start
from trimtab.config.settings import read_settings, validated
from trimtab.errors import InputError
from trimtab.records.comparable_scores import comparable_since
from trimtab.records.recorded_steps import read_run, read_steps
from trimtab.records.step_record import StepRecord
from trimtab.simulation.calibration.run import scenario_of_steps
from trimtab.simulation.scenario import Scenario, scenario_from
from trimtab.tuning.estimator import with_bias
from trimtab.tuning.reward_curve import rising_part


def steps_of(folder: Path, summary: dict[str, Any]) -> list[StepRecord]:
    return _with_undone(read_steps(folder / "steps.jsonl"), folder, summary)


def max_rate_scale_of(folder: Path) -> float | None:
    """The job's `max_learning_rate`, as a multiple of its rate."""
    job = read_settings(folder / "job.toml") if (folder / "job.toml").exists() else {}
    train = job.get("train", {})
    return scale_limit(train["learning_rate"], train["max_learning_rate"]) if "max_learning_rate" in train else None


def _with_undone(steps: list[StepRecord], folder: Path, summary: dict[str, Any]) -> list[StepRecord]:
    """If a live run ended on a rollback, no later step shows that, so those that were undone are added."""
    shown = steps[-1].rollbacks if steps else None
    if (summary.get("rollbacks") or 0) <= (shown or 0):
        return steps
    undone = read_steps(folder / "logs/undone-steps.jsonl")
    attempts = [index for index, step in enumerate(undone) if step.step == len(steps) + 1]
    return steps + undone[attempts[-1] :] if attempts else steps


@dataclass(frozen=True)
class PastRun:
    name: str
    setting: Setting
    steps: list[StepRecord]
    scenario: Scenario | None
    """The scenario that is calibrated from the run. It is None if the run is too short for that."""
    movable: tuple[Knob, ...] = KNOBS
    max_rate_scale: float | None = None
    """The highest multiple of its learning rate that the run's job allows."""
    rewards_after_step: int = 0
    """A resume changed how rewards are measured after this step, so earlier ones can't be compared with later ones."""

    @classmethod
    def of(cls, name: str, summary: dict[str, Any], steps: list[StepRecord]) -> "PastRun":
        scenario = None
        with contextlib.suppress(InputError):
            scenario = with_bias(scenario_of_steps(summary, steps, Path(name))[0])
        highest = max_rate_scale_of(Path(summary["run_folder"])) if "run_folder" in summary else None
        return cls(name, Setting(**summary["setting"]), steps, scenario, max_rate_scale=highest)

    @classmethod
    def read(cls, folder: Path) -> "PastRun":
        """The scenario starts from the job's values, even if the run's policy had replaced them."""
        file = folder / "job.toml"
        summary, steps = read_run(folder)
        steps = _with_undone(steps, folder, summary)
        fitted, _ = scenario_of_steps(summary, steps, folder)
        scenario = with_bias(fitted)
        limits = scenario.limits()
        job = read_settings(file)
        knobs = validated(Start, job.get("start", {}), str(file)).knobs(limits)
        if knobs != scenario.starting_knobs():
            start = Start(**{key: value for key, value in knobs._asdict().items() if key in Start.model_fields})
            scenario = scenario.model_copy(update={"start": start})
        if "setting" in summary:
            setting = validated(Setting, summary["setting"], str(folder / "summary.json"))
        elif "model" in job:  # the run was killed, or is from a release that didn't record its setting
            setting = validated(Job, job, str(file)).setting(limits.slots)
        else:
            setting = scenario_from(job, str(file)).setting()
        name = f"the run {folder.resolve().name}"
        setting = setting.model_copy(update={"slots": limits.slots})
        since = comparable_since(folder).step
        return cls(name, setting, steps, scenario, max_rate_scale=max_rate_scale_of(folder), rewards_after_step=since)

    @property
    def knobs(self) -> list[Knobs]:
        """The knobs of each step."""
        return [step.knobs for step in self.steps]

    @property
    def learnt(self) -> bool:
        """Whether a model really learnt, so that the run can say something about the learning rate."""
        return self.steps[0].has("reward_mean")

    @property
    def measured_gain(self) -> bool:
        return any(step.reward_gain is not None for step in self.steps)

    def climb(self, steps: list[StepRecord]) -> list[StepRecord]:
        """Those of `steps` in which the reward made the middle of its climb, or none if it never clearly rose."""
        trained = [step for step in steps if step.groups_with_gradient and step.reward_mean is not None]
        return rising_part([step for step in trained if step.step > self.rewards_after_step])
