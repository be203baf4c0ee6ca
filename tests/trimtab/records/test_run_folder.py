"""The run folder's records, and its lock: a plain flock, which `trimtab report` probes and earlier releases take."""

import fcntl
import json
import resource
import threading

import pytest

from benchmarks.mishaps import contents
from controller.policy import Policy
from trimtab.errors import InputError
from trimtab.records.comparable_scores import comparable_evals, first_reward
from trimtab.records.lock import lock
from trimtab.records.reading import iter_records
from trimtab.records.run_folder import RunFolder
from trimtab.records.step_record import StepRecord


def test_the_lock_excludes_a_plain_flock_and_its_file_outlasts_it(tmp_path):
    taken = lock(tmp_path)
    with (tmp_path / "lock").open("rb") as probe:
        with pytest.raises(BlockingIOError):
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
        (closer := threading.Thread(target=taken.close)).start()
        closer.join()
        fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert [path.name for path in tmp_path.iterdir()] == ["lock"]
        with pytest.raises(InputError, match="another run is using"):
            lock(tmp_path)


def test_a_run_waits_for_a_reports_probe(tmp_path):
    with (tmp_path / "lock").open("w") as probe:
        fcntl.flock(probe, fcntl.LOCK_SH)
        threading.Timer(0.1, probe.close).start()
        lock(tmp_path).close()


@pytest.mark.parametrize("end", [b"", b"\n\n", b'{"step": 3', b'{"ste\n', b"\0\0\0"])
def test_records_stream_without_a_torn_last_line(tmp_path, end):
    (tmp_path / "steps.jsonl").write_bytes(b'{"step": 1}\n\n{"step": 2}\n' + end)
    assert list(iter_records(tmp_path / "steps.jsonl")) == [{"step": 1}, {"step": 2}]
    assert list(iter_records(tmp_path / "missing.jsonl")) == []


def test_a_bad_line_before_the_last_is_named(tmp_path):
    (tmp_path / "steps.jsonl").write_bytes(b'{"step": 1}\n{"ste\n{"step": 3}\n')
    with pytest.raises(InputError, match="line 2 is not a JSON object"):
        list(iter_records(tmp_path / "steps.jsonl"))


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_the_first_reward_is_that_of_the_starting_weights_and_of_the_present_reward(tmp_path):
    rewards, lags = [0.04, 0.06, 0.3, 0.6, -0.4, 0.0], [0, 1, 1, 1, 0, 0]
    steps = [{"step": n + 1, "groups": 8, "reward_mean": rewards[n], "staleness_mean": lags[n]} for n in range(6)]
    write(tmp_path / "steps.jsonl", steps)
    write(tmp_path / "evals.jsonl", [{"step": step, "reward_mean": 0.5} for step in (0, 4, 4, 6)])
    assert (first_reward(tmp_path), len(comparable_evals(tmp_path))) == (pytest.approx(0.05), 4)
    for training_comparable, first in ((True, 0.05), (False, -0.4)):
        resume = {"step": 4, "comparable": False, "training_comparable": training_comparable, "evals": 2}
        write(tmp_path / "resumes.jsonl", [resume, {"step": 5, "comparable": True}])
        assert first_reward(tmp_path) == pytest.approx(first)
        assert [each["step"] for each in comparable_evals(tmp_path)] == [4, 6]


@pytest.fixture
def ended(tmp_path):
    """A run that was killed in the middle of a line, after an earlier start had failed."""
    folder = RunFolder(tmp_path, Policy(), Policy())
    folder.step(StepRecord(step=1))
    folder.close({"status": "failed"})
    (tmp_path / "error.txt").write_text("a traceback")
    with (tmp_path / "steps.jsonl").open("a") as steps:
        steps.write('{"ste')
    return tmp_path


def test_a_resume_can_be_withdrawn_until_it_touches_a_record(ended):
    before, other = contents(ended), Policy().changed({"collapse.max_rollbacks": 1})
    folder = RunFolder(ended, other, other, resume=True)
    assert not (ended / "summary.json").exists()
    assert (folder.withdraw(), contents(ended)) == (True, before)

    folder = RunFolder(ended, other, other, resume=True)
    folder.step(StepRecord(step=2))
    assert not folder.withdraw()
    folder.close({})
    assert list(iter_records(ended / "steps.jsonl")) == [{"step": 1}, {"step": 2}]
    assert contents(ended)[ended / "job.1.toml"] == before[ended / "job.toml"]
    assert [*ended.glob(".*"), *ended.glob("error.txt")] == []


def test_a_resume_that_finds_no_room_changes_nothing(ended):
    before, other = contents(ended), Policy().changed({"collapse.max_rollbacks": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(InputError, match="can't start a run"):
            RunFolder(ended, other, other, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(ended) == before
