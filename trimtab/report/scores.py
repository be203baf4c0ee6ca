"""Where a run's reward began and ended, in training and on held-out prompts. No two unlike scores are compared."""

from collections.abc import Iterator

import numpy as np

from trimtab.errors import InputError
from trimtab.monitoring.formatting import summed_gain
from trimtab.monitoring.readings import describe_coverage
from trimtab.records.comparable_scores import first_reward
from trimtab.report.records import Evaluation
from trimtab.report.run import Run
from trimtab.report.series import FEWEST_WINDOW_GROUPS, ends, smoothed_reward


def last_reward(run: Run) -> float | None:
    """The summary's figure, or the same mean over the last groups if there is no summary."""
    if run.summary and run.summary.reward_last is not None:
        return run.summary.reward_last
    latest = smoothed_reward(run, FEWEST_WINDOW_GROUPS)[run.column("step") > max(run.reward_changes, default=0)]
    rewards = ends(latest)
    return rewards[1] if rewards else None


def training_reward(run: Run) -> Iterator[str]:
    last = last_reward(run)
    if last is None:
        return
    first = starting_reward(run)
    if first is None:
        yield f"Reward ended at {last:.3f}."
    elif run.reward_changes:
        yield f"Since the resume at step {run.reward_changes[-1]}, reward {_went(first, last)}."
    else:
        yield f"Reward {_went(first, last)}."


def held_out_reward(run: Run) -> Iterator[str]:
    """A partial score is of other prompts than a whole one, so it is quoted but never compared."""
    scored = [each for each in comparable_evaluations(run) if each.reward_mean is not None]
    whole = [each for each in scored if not each.partial]
    if whole:
        first, last = whole[0], whole[-1]
        went = _went(*np.array([first.reward_mean, last.reward_mean], dtype=float))
        steps = f"at step {last.step}" if first is last else f"between steps {first.step} and {last.step}"
        whole_run = (first.step, last.step) == (0, run.last_step)
        error = "" if last.reward_error is None else f", with a standard error of {last.reward_error:.3f}"
        yield f"On held-out prompts, reward {went}{'' if whole_run else f' {steps}'}{error}."
        for each in [last] if coverage(first) == coverage(last) else [first, last]:
            if coverage(each):
                yield f"At step {each.step}: {coverage(each)}."
    if scored and scored[-1].partial:
        last = scored[-1]
        yield f"The held-out reward of step {last.step} was {last.reward_mean:.3f} ({coverage(last)})."


def measured_gain(run: Run) -> Iterator[str]:
    if not run.steps:
        return
    names = ("sum", "sum_error", "steps", "bridged")
    total, error, steps, bridged = (run.column(f"reward_gain_{name}")[-1] for name in names)
    if np.isfinite(total + error + steps):
        summed = summed_gain(total, error, int(steps), run.last_step, bridged if np.isfinite(bridged) else None)
        yield f"The measured gain sums to {summed}."
    elif steps == 0 and run.has("reward_mean"):
        yield "The gain could not be measured in any step."


def coverage(evaluation: Evaluation) -> str:
    return describe_coverage(evaluation.model_dump())


def starting_reward(run: Run) -> float | None:
    if any(resume.step is None and resume.changes_the_reward for resume in run.resumes):
        return None
    try:
        return first_reward(run.path)
    except (InputError, KeyError, TypeError):  # the first records are damaged, which the warnings say
        return None


def comparable_evaluations(run: Run) -> list[Evaluation]:
    breaks = [resume for resume in run.resumes if resume.changes_held_out_scores]
    if any(resume.step is None for resume in breaks):
        return run.evaluations[-1:]
    return [each for each in run.evaluations if not breaks or each.number >= breaks[-1].evals]


def _went(first: float, last: float) -> str:
    return f"was {last:.3f}" if f"{first:.3f}" == f"{last:.3f}" else f"went from {first:.3f} to {last:.3f}"
