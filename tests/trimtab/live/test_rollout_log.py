"""The Parquet files of a run folder, with no run."""

from types import SimpleNamespace

import pandas as pd
import pytest

from controller.policy import Policy
from sampler.rollout import Rollout
from trimtab.live.group_store import StoredGroup
from trimtab.live.rollout_log import RolloutLog
from trimtab.records.run_folder import RunFolder

DATASET = SimpleNamespace(prompt=lambda row: [{"role": "user", "content": f"é{row}"}])


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path, Policy(), Policy())
    yield folder
    folder.close({})


def keep(log, step, rows, text="a\ud83d"):
    for row in rows:
        group = StoredGroup(0, row, {}, finished=[Rollout(0, index, [1], 1, text=text) for index in range(2)])
        log.add(log.chosen(step, DATASET, group, [0.0, 1.0]))
    log.flush()


def test_the_files_follow_the_records_back_and_forward_and_a_users_file_stays(folder):
    def steps():
        return sorted(set(pd.read_parquet(folder.path / "rollouts").step))

    log = RolloutLog(folder, 1)
    marks = []
    for step in (1, 2, 3):
        keep(log, step, [step])
        marks.append(folder.mark())
    (mine := folder.path / "rollouts/_notes.txt").touch()
    undone = folder.mark_undone()
    folder.rewind(marks[0])
    assert (steps(), mine.exists()) == ([1], True)
    folder.bring_back(undone, marks[1])
    assert steps() == [1, 2]
    first = pd.read_parquet(folder.path / "rollouts").iloc[0]
    assert (first.prompt, first.response) == ('[{"role": "user", "content": "é1"}]', "a?")


def test_past_its_size_it_keeps_whole_groups_of_a_falling_share_of_the_prompts(folder):
    log = RolloutLog(folder, 0.05)
    for step in range(1, 16):
        keep(log, step, range(1000))
    steps = pd.read_parquet(folder.path / "rollouts").groupby("step")
    shares = steps.kept_share.first()
    assert (shares[1], shares[15] < 0.5, shares.is_monotonic_decreasing) == (1, True, True)
    assert (steps.size() / 2000).tolist() == pytest.approx(shares.tolist(), abs=0.005)
    assert set(steps.reward.mean()) == {0.5}
    assert set(steps.get_group(15).row) < set(steps.get_group(10).row)
