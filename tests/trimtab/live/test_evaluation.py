"""A held-out score says what it left out. The responses are given here, so no model runs."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.trimtab.commands import records, settings, trimtab
from trimtab.config.job import load_job
from trimtab.config.user_code.errors import RewardError
from trimtab.data.chat_template import ChatTemplate
from trimtab.data.dataset import Dataset
from trimtab.data.held_out import HeldOut
from trimtab.data.prompts import Prompts
from trimtab.live.evaluation import Evaluation, Losses
from trimtab.live.pass_rates import SetResult, figures_of, summed_up
from trimtab.live.rollout_log import RolloutLog
from trimtab.monitoring.metrics import Metrics
from trimtab.monitoring.terminal import Terminal
from trimtab.records.step_record import StepRecord


def dataset_of(texts, **columns):
    return Dataset("", [{"prompt": text, **columns} for text in texts], None, None)


@pytest.fixture
def prompts_of(job):
    template = ChatTemplate(AutoTokenizer.from_pretrained(job.parent / "model"))
    return lambda dataset, unanswered=(): Prompts(dataset, template, 10, unanswered)


async def evaluate(held_out, job, scorable):
    """Every response is one token, and scores 1 if its row is `scorable`."""
    records, rollouts, tasks = [], [], []

    async def rewards(_, group):
        if group.row not in scorable:
            raise RewardError("the reward raised")
        return SimpleNamespace(rewards=[1.0])

    spawner = SimpleNamespace(spawn=lambda _, work: tasks.append(work))
    log = RolloutLog(SimpleNamespace(path=Path(job.data.path).parent), 0)
    evaluation = Evaluation(held_out, job, SimpleNamespace(rewards=rewards), spawner, records.append, Losses(), log)
    evaluation.begin(7, 0.0)
    evaluation.fill_seats(SimpleNamespace(number=0, order=lambda _, sent: rollouts.extend(sent)), 1000)
    for rollout in rollouts:
        rollout.append(2, -1.0, 7)
    evaluation.take_report(0, SimpleNamespace(finished=rollouts, handed_over=None))
    await asyncio.gather(*tasks)
    return records[0]


def test_the_record_the_terminal_and_the_metrics_say_what_a_score_left_out(job, prompts_of, capsys):
    rows = dataset_of([*(f"{number}=" for number in range(100)), *["1" * 11] * 100])
    held_out = HeldOut(prompts_of(rows, unanswered=range(95, 100)), 256, dataset_of(["3=", "4=", "50="]))
    record = asyncio.run(evaluate(held_out, load_job(job), scorable=range(15)))
    counts = {"prompts": 15, "too_long": 100, "unusable": 5, "failed": 80, "in_training": 2, "partial": True}
    assert record.items() >= (counts | {"reward_mean": 1.0}).items()

    step = StepRecord(step=8, time_s=1.0, eval_reward_mean=record["reward_mean"], eval=figures_of(record))
    Terminal().step(step)
    assert capsys.readouterr().err.splitlines()[0] == (
        "  == step 7: held-out reward 1.000 +/- 0.000, pass@1 1.000 (15 of 200 prompts: 100 too long, 5 unusable, "
        "80 failed; 2 of the 15 scored are in the training data; partial)"
    )
    (metrics := Metrics()).step(step)
    (family,) = (each for each in metrics.collect() if each.name == "trimtab_evaluation")
    assert {sample.labels["name"]: sample.value for sample in family.samples}.items() >= counts.items()


@pytest.mark.parametrize(
    ("scored", "failed", "too_long", "partial"),
    [(10, 0, 0, False), (8, 2, 0, False), (7, 3, 0, True), (10, 0, 10, False), (10, 0, 11, True), (0, 0, 4, True)],
)
def test_a_score_is_partial_if_any_set_is_badly_so(scored, failed, too_long, partial):
    sets = {"large": SetResult([[1]] * 500), "small": SetResult([[1]] * scored + [None] * failed, too_long)}
    record = summed_up(sets, 1, 1.0)
    assert [record["partial"], *(each["partial"] for each in record["sets"].values())] == [partial, False, partial]


def test_an_environments_rows_are_trained_on_only_if_all_their_columns_are(prompts_of):
    held_out = prompts_of(dataset_of(["1="], seed=1))
    assert HeldOut(held_out, 5, dataset_of(["1="], seed=2), whole_rows=True).in_training == set()
    assert HeldOut(held_out, 5, dataset_of(["2=", "1="], seed=1), whole_rows=True).in_training == {0}


def test_an_evaluation_that_the_run_waits_for_has_more_seats_than_a_low_concurrency(job, tmp_path):
    (policy := tmp_path / "one.toml").write_text('[concurrency]\nmode = "pinned"\nvalue = 1\n')
    keys = settings(cluster__slots=2, start__batch_groups=1, train__steps=2, eval__max_prompts=32)
    out = tmp_path / "out"
    command = trimtab("run", job, f"--out={out}", f"--policy={policy}", "--set=eval.path=train.jsonl", *keys)
    assert command.status == 0, command.stderr
    steps = records(out / "steps.jsonl")
    assert max(each["sequences"] / each["steps"] for each in steps[0]["decode"]) > 16
    assert {step["concurrency"] for step in steps} == {1}
