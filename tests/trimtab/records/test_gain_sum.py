"""The summed gain and the share of responses cut off, in the records and the summary of a run."""

import math

import pytest

from controller.policy import Policy
from tests.scenarios import Run, scenario, static
from trimtab.records.run_folder import RunFolder
from trimtab.records.step_record import StepRecord

LEARNER = {"task": "dense", "learning_rate": 0.004, "target_reward": 0.99, "max_hours": 0.05}


def test_the_sum_covers_the_steps_that_have_a_gain():
    run = static(scenario(learner=LEARNER), seed=100).records.steps
    measured = [step for step in run if step.reward_gain is not None]
    assert (run[0].reward_gain_sum, run[0].reward_gain_steps) == (None, 0)
    assert run[-1].reward_gain_steps == len(measured) < len(run)
    assert run[-1].reward_gain_sum == pytest.approx(sum(step.reward_gain for step in measured))
    assert run[-1].reward_gain_sum_error == pytest.approx(math.hypot(*(step.reward_gain_error for step in measured)))


def test_the_summary_has_the_sum_of_the_steps_that_a_rewind_kept(tmp_path):
    folder = RunFolder(tmp_path, Policy(), Policy())
    folder.step(StepRecord(step=1, reward_gain_sum=0.25, reward_gain_sum_error=0.5, reward_gain_steps=1))
    mark = folder.mark()
    folder.step(StepRecord(step=2, reward_gain_sum=-1.0, reward_gain_sum_error=0.7, reward_gain_steps=2))
    folder.rewind(mark)
    summary = folder.close({})
    assert (summary["reward_gain_sum"], summary["reward_gain_steps"], summary["kl_from_start"]) == (0.25, 1, None)


def test_the_share_cut_off_counts_the_responses_that_reached_the_limit():
    for step in Run(scenario(max_tokens=1200, target_progress=2)).records.steps[2:]:
        lengths = [length for group in step.response_tokens for length in group]
        assert 0 < step.cut_off_share == lengths.count(1200) / len(lengths)
