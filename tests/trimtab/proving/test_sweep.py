"""The sweep's search and the table of scores, on made-up curves whose best settings are known."""

import math

import pytest

from benchmarks import proving, proving_sweep
from benchmarks.proving_runs import TASKS, OutOfTime, Setting, Task
from benchmarks.proving_sweep import SEEDS, Sweep
from controller.knobs import Knobs
from trimtab.proving import run as ground
from trimtab.proving.curve import Point

BLANK = dict.fromkeys(Point.__annotations__, 0) | {"settings": {}, "workload": {"response_tokens": 1}}


@pytest.fixture
def task_with(tmp_path, monkeypatch):
    """A task that starts from 16 groups at a rate of 1e-3. `reward` takes a setting and the share of the time gone."""
    monkeypatch.setattr(proving_sweep, "fastest_layout", lambda _, __, batch, limit: Knobs(1, batch, limit, 64))
    monkeypatch.setattr(proving_sweep, "groups_per_s", lambda *_: 1.0)

    def task_with(reward):
        def prove_fixed(scenario, knobs, seed, give_up):
            return {"steps": 1, "held_out": curve(lambda share: reward(Setting(knobs, scenario.learning_rate), share))}

        monkeypatch.setattr(ground, "prove_fixed", prove_fixed)
        return Task(TASKS / "sparse", tmp_path)

    return task_with


def curve(reward):
    horizon = Task(TASKS / "sparse").scenario.learner.max_hours
    return [BLANK | {"hours": horizon * tenth / 10, "reward": reward(tenth / 10)} for tenth in range(11)]


def chosen(found, kind):
    knobs, rate = Setting.read(found["best"][kind])
    return knobs.batch_groups, knobs.max_staleness, rate


def bowl(setting, share):
    knobs, rate = setting
    ratios = knobs.batch_groups / 64, max(knobs.max_staleness, 0.5) / 2, rate / 3e-3
    return 1 - math.exp(-6 * share / (1 + 0.2 * sum(math.log(ratio) ** 2 for ratio in ratios)))


def test_the_search_finds_the_best_setting_and_a_stopped_one_goes_on(task_with):
    task = task_with(bowl)
    with pytest.raises(OutOfTime):
        Sweep(Task(task.folder, task.results, last_start=0), 18).run()
    found = Sweep(task, 18).run()
    assert (chosen(found, "job-rate"), chosen(found, "swept")) == ((64, 2, 1e-3), (64, 2, 3e-3))
    assert all(task.records(seed=SEEDS[1], **setting) for setting in found["best"].values())
    assert Sweep(Task(task.folder, task.results, last_start=0), 18).run() == found


def test_a_rate_that_cannot_reach_the_target_gets_the_setting_that_is_fastest_to_its_own(task_with):
    def reward(setting, share):
        if setting.rate != 1e-3:
            return min(1, 2 * share)
        return min(0.5, 5 * share) if setting.knobs.batch_groups == 16 else 0.5 * share

    assert chosen(Sweep(task_with(reward), 18).run(), "job-rate")[0] == 16


def test_a_ratio_is_marked_when_only_the_baseline_missed_the_target(tmp_path):
    task = Task(TASKS / "sparse", tmp_path)
    task.add({"sweep": True, "start": 0, "best_reward": 1, "job_rate_reward": 1})
    arms = {
        "job-rate": [{"seed": 100, "held_out": curve(lambda share: min(0.89, 5 * share))}],
        "default": [{"seed": 100, "held_out": curve(lambda share: share)}],
        "swept": [],
    }
    assert "0.23?" in list(proving._score_rows(task, arms))[1]
